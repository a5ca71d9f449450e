// SPDX-License-Identifier: GPL-2.0-only
/* Geneve's header and its keyed tag, as anycastd/core/geneve.py makes them. */
#include "tcprst.h"

#define OPTION_WORDS	3
#define TAG_WORDS	2
#define VNI		7473
#define OPTION_CLASS	0xffac
#define TYPE_PLAIN	1
#define TYPE_OFFERED	2
#define PROBES_PORT	49152

/* The host may have Geneve tunnels of its own on the same port. */
bool tcprst_geneve_is_ours(const struct tcprst_geneve *geneve)
{
	return geneve->option_words == OPTION_WORDS && !geneve->flags &&
	       geneve->vni == htonl(VNI << 8) && geneve->option_class == htons(OPTION_CLASS) &&
	       (geneve->option_type == TYPE_PLAIN || geneve->option_type == TYPE_OFFERED) &&
	       geneve->tag_words == TAG_WORDS;
}

bool tcprst_geneve_is_offered(const struct tcprst_geneve *geneve)
{
	return geneve->option_type == TYPE_OFFERED;
}

static __le64 tag_of(const struct tcprst_config *config, const struct tcprst_vouched *vouched,
		     int key)
{
	siphash_key_t words;

	memcpy(&words, config->geneve_keys[key], sizeof(words));
	le64_to_cpus(&words.key[0]);
	le64_to_cpus(&words.key[1]);
	return cpu_to_le64(siphash(vouched, offsetofend(struct tcprst_vouched, probe_kind), &words));
}

/* Returns which key made the tag, or -1. */
int tcprst_geneve_key(const struct tcprst_config *config, const struct tcprst_geneve *geneve,
		      const struct tcprst_vouched *vouched)
{
	int key;

	for (key = 0; key < ARRAY_SIZE(config->geneve_keys); key++)
		if (geneve->tag == tag_of(config, vouched, key))
			return key;
	return -1;
}

/* Makes a probe's header that of its answer. NAT may have changed its source port. */
void tcprst_geneve_turn_round(const struct tcprst_config *config, struct tcprst_geneve *geneve,
			      const struct tcprst_vouched *answer, int key)
{
	geneve->udp.source = htons(PROBES_PORT);
	geneve->udp.check = 0;
	geneve->tag = tag_of(config, answer, key);
}
