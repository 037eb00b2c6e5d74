"""Log lines that appear only once, since an agent repeats their cause with every request."""

import logging
from functools import lru_cache
from itertools import count

log = logging.getLogger(__name__)
notice = log.info

# A filter also sees the records that come from child processes.
_occurrences = lru_cache(maxsize=256)(lambda line: count())
log.addFilter(lambda record: next(_occurrences(record.getMessage())) == 0)
