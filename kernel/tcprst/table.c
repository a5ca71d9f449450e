// SPDX-License-Identifier: GPL-2.0-only
/*
 * The bounded tables of announced and learned connections.
 *
 * Not an rhashtable: the daemon deletes entries between the batches of a listing, and a walk of one
 * may then miss others. With fixed buckets, the cursor is a bucket's number.
 */
#include "tcprst.h"

#define ENTRIES_PER_BUCKET	4	/* when the table is full */
#define BUCKETS_PER_CALL	65536	/* so that a listing never takes long */

struct entry {
	struct hlist_node link;
	struct tcprst_flow flow;
	u32 value;
	struct rcu_head rcu;
};

struct tcprst_table {
	spinlock_t lock;	/* for writers */
	unsigned int count, bucket_count;
	siphash_key_t key;
	struct hlist_head *buckets;
};

static const unsigned int capacities[__TCPRST_TABLES] = {
	[TCPRST_TABLE_ANNOUNCED] = 1 << 20,
	[TCPRST_TABLE_LEARNED] = 1 << 21,
};

static struct kmem_cache *entries;

int __init tcprst_tables_init(void)
{
	entries = kmem_cache_create("tcprst_entry", sizeof(struct entry), 0, 0, NULL);
	return entries ? 0 : -ENOMEM;
}

void tcprst_tables_exit(void)
{
	rcu_barrier();
	kmem_cache_destroy(entries);
}

struct tcprst_table *tcprst_table_create(enum tcprst_table_id id)
{
	struct tcprst_table *table = kzalloc(sizeof(*table), GFP_KERNEL);

	if (!table)
		return NULL;
	spin_lock_init(&table->lock);
	get_random_bytes(&table->key, sizeof(table->key));
	table->bucket_count = capacities[id] / ENTRIES_PER_BUCKET;
	table->buckets = kvcalloc(table->bucket_count, sizeof(*table->buckets), GFP_KERNEL);
	if (table->buckets)
		return table;
	kfree(table);
	return NULL;
}

/* Nobody may be able to reach it any more. */
void tcprst_table_free(struct tcprst_table *table)
{
	struct hlist_node *next;
	struct entry *entry;
	unsigned int i;

	if (!table)
		return;
	for (i = 0; table->count; i++) {
		hlist_for_each_entry_safe(entry, next, &table->buckets[i], link) {
			kmem_cache_free(entries, entry);
			table->count--;
			cond_resched();
		}
	}
	kvfree(table->buckets);
	kfree(table);
}

static struct hlist_head *bucket_of(struct tcprst_table *table, const struct tcprst_flow *flow)
{
	return &table->buckets[siphash(flow, sizeof(*flow), &table->key) & (table->bucket_count - 1)];
}

static struct entry *find(struct hlist_head *bucket, const struct tcprst_flow *flow)
{
	struct entry *entry;

	hlist_for_each_entry_rcu(entry, bucket, link)
		if (!memcmp(&entry->flow, flow, sizeof(*flow)))
			return entry;
	return NULL;
}

/* This and the next two need RCU's read lock. Returns the place of the value. */
u32 *tcprst_table_find(struct tcprst_table *table, const struct tcprst_flow *flow)
{
	struct entry *entry = READ_ONCE(table->count) ? find(bucket_of(table, flow), flow) : NULL;

	return entry ? &entry->value : NULL;
}

int tcprst_table_add(struct tcprst_table *table, const struct tcprst_flow *flow, u32 value)
{
	struct hlist_head *bucket = bucket_of(table, flow);
	struct entry *entry = NULL;
	int err = -EEXIST;

	spin_lock_bh(&table->lock);
	if (find(bucket, flow))
		goto out;
	err = -ENOSPC;
	if (table->count < table->bucket_count * ENTRIES_PER_BUCKET)
		entry = kmem_cache_alloc(entries, GFP_ATOMIC | __GFP_NOWARN);
	if (!entry)
		goto out;
	entry->flow = *flow;
	entry->value = value;
	hlist_add_head_rcu(&entry->link, bucket);
	WRITE_ONCE(table->count, table->count + 1);
	err = 0;
out:
	spin_unlock_bh(&table->lock);
	return err;
}

static void free_entry(struct rcu_head *rcu)
{
	kmem_cache_free(entries, container_of(rcu, struct entry, rcu));
}

void tcprst_table_delete(struct tcprst_table *table, const struct tcprst_flow *flow)
{
	struct hlist_head *bucket = bucket_of(table, flow);
	struct entry *entry;

	spin_lock_bh(&table->lock);
	entry = find(bucket, flow);
	if (entry) {
		hlist_del_rcu(&entry->link);
		WRITE_ONCE(table->count, table->count - 1);
		call_rcu(&entry->rcu, free_entry);
	}
	spin_unlock_bh(&table->lock);
}

/* Copies whole buckets. Returns the number of entries, and sets the cursor to 0 at the end. */
int tcprst_table_list(struct tcprst_table *table, u32 *cursor, struct tcprst_flow *flows,
		      u8 *values, unsigned int room)
{
	unsigned int i = *cursor, listed = 0, count = 0, stop;
	struct entry *entry;

	if (i >= table->bucket_count)
		return -EINVAL;
	if (!READ_ONCE(table->count)) {
		*cursor = 0;
		return 0;
	}
	stop = min(i + BUCKETS_PER_CALL, table->bucket_count);
	rcu_read_lock();
	for (; i < stop; i++, listed = count) {
		hlist_for_each_entry_rcu(entry, &table->buckets[i], link) {
			if (count == room)
				goto full;
			flows[count] = entry->flow;
			values[count++] = READ_ONCE(entry->value);
		}
	}
full:
	rcu_read_unlock();
	if (i == *cursor)
		return -EMSGSIZE;
	*cursor = i % table->bucket_count;
	return listed;
}
