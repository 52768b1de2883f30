"""The constants of plugin/include/jax_xhost/extension.h, and the core's limits."""

# JaxXhost_Code
MISMATCH, PEER_FAILED, TIMEOUT, CANCELLED, SYSTEM = 2, 3, 4, 5, 6

# JaxXhost_Mode
COPY, ADD_INTEGER, ADD_FLOAT, ADD_BFLOAT16, ADD_COMPLEX, ADD_BY_TABLE, SNAPSHOT = range(7)
STAGED = 8

# JaxXhost_DependencyKind
SEND_AFTER_STREAM, RECEIVE_AFTER_STREAM = 2, 3

# JaxXhost_Stage: the milestones of a call, which the header explains
ENDED, RECEIVED, ENQUEUED, RELEASED, MET, AWAITED, AGREED, DRAINED = range(8)
UNLESS_MET = 0x100

# JaxXhost_NoticeKind
CLOSED, REPORTS, DEBUG, WARNING, NOTE, PEER_LOST = range(6)

# A device id is its process, shifted by this, plus its index in that process.
PROCESS_SHIFT = 32
INDEX_MASK = (1 << PROCESS_SHIFT) - 1

MAX_RANK = 32
MAX_TAG_BYTES = 1024
MAX_LEAVES = 1 << 17
MAX_DESCRIPTION_BYTES = 32 << 20
MAX_STRIPES = 16
