"""The daemon's log, as text or as a JSON object on each line."""

import datetime
import json
import logging
import os


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        return json.dumps(line | getattr(record, "fields", {}))


def set_up(*, verbose: bool, as_json: bool) -> None:
    stamp = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    handler = logging.StreamHandler()
    handler.setFormatter(
        _Json() if as_json else logging.Formatter(stamp + "%(levelname)s %(message)s")
    )
    logging.basicConfig(handlers=[handler])
    for package in ("anycastd", "peer_sync"):
        logging.getLogger(package).setLevel(logging.DEBUG if verbose else logging.INFO)
