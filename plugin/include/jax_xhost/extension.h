/* The jax_xhost PJRT extension: transfers into buffers that already exist on other hosts.
 *
 * Find the table by walking a PJRT_Api's extension chain for JAX_XHOST_EXTENSION_TYPE, or call
 * JaxXhost_GetExtension(). This header needs no other, and may be mixed with pjrt_c_api.h.
 *
 * Zero every argument struct and set its struct_size to sizeof. Later versions only append
 * fields and table entries, and take the smaller structs of earlier ones; structs that are passed
 * in arrays never change. Every function is thread-safe. Errors and events are the extension's
 * own: never pass one to a PJRT function.
 */
#ifndef JAX_XHOST_EXTENSION_H_
#define JAX_XHOST_EXTENSION_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define JAX_XHOST_EXTENSION_TYPE 0x58484f53 /* "XHOS" */
#define JAX_XHOST_ABI_VERSION 3

/* The id of a process's index-th device, in a session that is given a process_count. */
#define JAX_XHOST_DEVICE(process, index) (((int64_t)(process) << 32) | (int64_t)(index))

struct PJRT_Client;
struct PJRT_Client_Create_Args;
struct PJRT_Buffer;

typedef struct JaxXhost_Session JaxXhost_Session;
typedef struct JaxXhost_Event JaxXhost_Event;

typedef enum {
  JaxXhost_InvalidArgument = 1, /* The call is wrong. Nothing was read or written. */
  JaxXhost_Mismatch = 2,        /* The two ends disagree. */
  JaxXhost_PeerFailed = 3,      /* The peer died, closed, cancelled, refused or failed. */
  JaxXhost_Timeout = 4,         /* No progress for the timeout. */
  JaxXhost_Cancelled = 5,       /* By Event_Cancel or Session_Close. */
  JaxXhost_System = 6           /* The operating system, CUDA or NCCL failed here. */
} JaxXhost_Code;

/* Release with Error_Destroy. */
typedef struct JaxXhost_Error {
  int32_t code; /* A JaxXhost_Code. */
  int32_t peer; /* A process index, or -1. */
  const char* message;
  uint64_t cause; /* Errors of one session with the same nonzero cause stem from one failure. */
  bool cancelled; /* The cause is an Event_Cancel, here or at the peer. Since version 2. */
} JaxXhost_Error;

typedef struct JaxXhost_Bytes {
  const char* data;
  size_t size;
} JaxXhost_Bytes;

/* ---- Sessions ---- */

/* Where processes publish their addresses. Called on one thread of the session. */
typedef struct JaxXhost_Store {
  void* context;
  bool (*put)(void* context, JaxXhost_Bytes key, JaxXhost_Bytes value);
  /* Copies at most `capacity` bytes and returns their count, or 0 if there is no such key yet.
   * The value "gone: <reason>" says that its process will never answer. */
  size_t (*try_get)(void* context, JaxXhost_Bytes key, char* value, size_t capacity);
  void (*release)(void* context); /* Optional. Once the session and its events are gone. */
} JaxXhost_Store;

typedef struct JaxXhost_Session_Create_Args {
  size_t struct_size;
  /* Optional: a client of the plugin, and the arguments it was created from, for their key-value
   * callbacks. The client and the callbacks must outlive the session. */
  struct PJRT_Client* client;
  const struct PJRT_Client_Create_Args* client_args;
  /* If process_count is 0, the client's processes and global device ids are used. Otherwise specs
   * use JAX_XHOST_DEVICE ids, whose index counts a client's addressable devices. */
  int32_t process_index;
  int32_t process_count;
  JaxXhost_Store store;         /* Replaces the client's callbacks. */
  const int32_t* cuda_ordinals; /* Without a client: of this process's devices, by index. */
  size_t num_cuda_ordinals;

  const char* name;              /* Sessions talk only to sessions of the same name. Optional. */
  const char* transport;         /* For host memory: "auto" (or null), "shm", "tcp" or "rdma". */
  const char* network_interface; /* A name or an address to listen on. If null... */
  const char* route_to;          /* ...the one that reaches this host. If null too, loopback. */
  int32_t stripes;               /* Extra TCP connections: 0 by core count, -1 none, up to 16. */
  const char* const* peer_names; /* process_count names for messages. Optional. */
  bool reports;                  /* Keep notices and ended calls until they are fetched. */

  JaxXhost_Session* session; /* out */

  /* Since version 2. All are optional. */
  const uint16_t* ports; /* Listen on the first of these that is free, and not on any port. */
  size_t num_ports;
  const char* advertise; /* The host name or address that peers dial, if not the one bound. */
  /* TLS 1.3 on every TCP connection, with keys from the store. It needs libssl.so.3 on both ends.
   * NCCL's own connections are not covered. */
  bool encrypt;

  /* Since version 3. */
  /* If 1, other jobs join and leave while it runs, by Session_Join. It takes no client and no
   * store, and makes no transfers itself. Its process_index only chooses among network cards. */
  uint64_t open;
} JaxXhost_Session_Create_Args;

/* Lets the processes of another job into an open session, on its port and its threads. */
typedef struct JaxXhost_Join_Args {
  size_t struct_size;
  JaxXhost_Session* session;
  /* The two jobs number their processes together, as if they formed one session. */
  int32_t process_index;
  int32_t process_count;
  int32_t first_guest; /* The other job's processes are this one and those that follow it. */
  int32_t num_guests;
  const char* const* peer_names; /* process_count names for messages. */

  /* out: a session for transfers with these guests, whose arguments use those numbers. Closing it
   * fails its calls, and leaves the other guests alone. Its notices, reports and statistics are the
   * open session's. Always destroy it. */
  JaxXhost_Session* joined;
  /* out: errors, notices and statistics call the guests by this number and those that follow. */
  int32_t first_peer;
} JaxXhost_Join_Args;

/* ---- Transfers ---- */

#define JAX_XHOST_MAX_RANK 32

/* Part of a buffer: elements in row-major order of `extents`. All lengths count elements. */
typedef struct JaxXhost_Region {
  int32_t element_bits; /* 1, 2, 4 (packed from the low bits up), or a multiple of 8. */
  int32_t rank;
  int64_t offset;
  const int64_t* extents;
  const int64_t* strides;
  /* If not null, position i along dimension index_dim lies at indices[i] times its stride. */
  const int64_t* indices;
  int32_t index_dim;
} JaxXhost_Region;

typedef enum {
  JaxXhost_Copy = 0,
  /* Destinations in host memory only: add the elements to those that are there. */
  JaxXhost_AddInteger = 1, /* 8 to 64 bits, wrapping. */
  JaxXhost_AddFloat = 2,   /* IEEE, 16 to 64 bits. */
  JaxXhost_AddBFloat16 = 3,
  JaxXhost_AddComplex = 4, /* 64 or 128 bits. */
  JaxXhost_AddByTable = 5, /* Up to 8 bits: old + new is table[old * 256 + new]. */
  /* Sources in host memory only: not read after CrossHostTransferBuffers returns. */
  JaxXhost_Snapshot = 6,
  /* Sources only, since version 2: `data` is no address but a number from 1 up, that of the address
   * which Event_Supply will bring. Specs leave in order, each as soon as it has its memory. */
  JaxXhost_Supplied = 7,
  /* Since version 2: `data` is a number from 1 up, and Event_Lend brings host memory for it while
   * the call runs. If one end of a call is staged in this process, all are. Neighbouring staged
   * specs with the same leaf and devices pair with the peer's as if they were one. */
  JaxXhost_Staged = 8
} JaxXhost_Mode;

/* One end of a spec. Ignored if its device belongs to another process. */
typedef struct JaxXhost_Memory {
  /* A buffer of the session's client. The extension waits until it is ready and holds its memory
   * until the transfer is released, even through PJRT_Buffer_Delete. Do not destroy the handle in
   * that time, and let nothing else read a destination. */
  struct PJRT_Buffer* buffer;
  /* Or raw memory, which the caller keeps valid until JaxXhost_Released. */
  void* data;
  uint64_t size;
  const JaxXhost_Region* region; /* Null for all of it. */
  int32_t mode;                  /* A JaxXhost_Mode. Adding needs a region. */
  const uint8_t* table;          /* 65,536 bytes, valid until JaxXhost_Released. */
} JaxXhost_Memory;

/* A send, a receive, or (with both devices in this process) a copy. Between two processes, specs
 * pair in order. Copies to one device run in order, after the call's receives, so they may read
 * those. But copies from JaxXhost_Supplied sources come first, once the receives are agreed. */
typedef struct JaxXhost_Spec {
  int64_t src_device;
  int64_t dst_device;
  JaxXhost_Memory src;
  JaxXhost_Memory dst;
  uint32_t leaf; /* Groups specs for JaxXhost_Tie. Equal on both ends. */
} JaxXhost_Spec;

typedef enum {
  JaxXhost_AfterPjrtEvent = 1,    /* handle is a PJRT_Event*, which stays the caller's. */
  JaxXhost_SendAfterStream = 2,   /* handle is a CUstream: sources wait for its work so far. */
  JaxXhost_ReceiveAfterStream = 3 /* The same for destinations. */
} JaxXhost_DependencyKind;

typedef struct JaxXhost_Dependency {
  int32_t kind;
  int64_t device; /* The stream's. */
  void* handle;
} JaxXhost_Dependency;

/* A channel on which the call takes a turn, even if no spec uses it. */
typedef struct JaxXhost_Channel {
  int32_t peer;
  bool send;
} JaxXhost_Channel;

/* `leaf` is the same memory as the earlier leaf `first`. A tied destination is sent once, and
 * its sender must have tied the two sources. */
typedef struct JaxXhost_Tie {
  uint32_t leaf;
  uint32_t first;
} JaxXhost_Tie;

/* What a process knows of a call's indices. Values that are nonzero on two processes must agree. */
typedef struct JaxXhost_Pages {
  uint64_t count_plus_one;
  uint64_t src_digest;
  uint64_t dst_digest;
} JaxXhost_Pages;

/* Lets two processes notice that they saw one call differently, so that one of them took no turn
 * where the other did. Without it, that turn would be paired with a later call. */
typedef struct JaxXhost_Origin {
  uint64_t site; /* Equal for calls from the same place in the program. 0 turns the check off. */
  /* Digests of what each side is and where it lies, or 0 if unknown. The lowest bit is set if
   * other processes may have placed that side elsewhere. */
  uint64_t src;
  uint64_t dst;
} JaxXhost_Origin;

typedef struct JaxXhost_Transfer_Args {
  size_t struct_size;
  JaxXhost_Session* session;
  const JaxXhost_Dependency* dependencies;
  size_t num_dependencies;
  const JaxXhost_Spec* specs;
  size_t num_specs;
  JaxXhost_Event** events; /* out, optional: num_specs events. */
  JaxXhost_Event* event;   /* out: the whole call's. Always destroy it. */

  /* All that follows is optional. */
  bool cuda; /* Raw memory is CUDA device memory. */
  JaxXhost_Bytes tag;
  double timeout_seconds; /* Without progress. 0 means 600; infinity is allowed. */
  /* Lines of text that must be equal on both ends. By default, each buffer's type, shape and
   * layout; of raw memory or a region, its size. */
  JaxXhost_Bytes description;
  JaxXhost_Pages pages;
  const JaxXhost_Channel* channels;
  size_t num_channels;
  const JaxXhost_Tie* src_ties;
  size_t num_src_ties;
  const JaxXhost_Tie* dst_ties;
  size_t num_dst_ties;
  const char* refusal; /* Only take a turn on the channels, and give the peers this reason. */
  bool connect_only;   /* Only connect: take no turn and touch no memory. */
  uint64_t user_id;    /* If not 0, Session_Collect reports the call under this id. */

  /* Since version 2. */
  /* Take the turn on `channels` now, with no specs: Event_Bind brings those. */
  bool bind_later;
  /* With bind_later, for a call that cannot be planned without the peers: opaque bytes for their
   * Event_PeerSide. A call's peers must pass the same ones, though one may append to them. */
  JaxXhost_Bytes side;
  uint64_t expected_bytes; /* With bind_later: what to show as its size meanwhile. */
  bool uncounted;          /* Leave the call out of Session_Stats. */
  JaxXhost_Origin origin;
  /* For Event_Bind, to plan ahead of the peers: bind only once they have called, and only if their
   * `side` is this one. Otherwise the call is reported as Met, as usual. The specs must be in host
   * memory that is ready, and no snapshots. */
  JaxXhost_Bytes if_peer_side;

  /* Since version 3. */
  /* With bind_later and no `side`, for a call that only receives: if 1, it hears the peers' side
   * first, and gives its own with Event_Describe. The peers are Met only then. */
  uint64_t side_later;
} JaxXhost_Transfer_Args;

typedef enum {
  JaxXhost_Ended = 0,    /* Sends, receives and copies have ended. */
  JaxXhost_Received = 1, /* Host: receives have ended. CUDA: they are agreed and on a stream. */
  JaxXhost_Enqueued = 2, /* Its channels have room, and untagged CUDA work is on a stream. */
  JaxXhost_Released = 3, /* As Ended; after an error, also no source is read any more. */
  /* Since version 2. */
  JaxXhost_Met = 4,     /* Every peer has made its call, so Event_PeerSide has an answer. */
  JaxXhost_Awaited = 5, /* A peer has made its call, and wants to send; or none sends to it. */
  JaxXhost_Agreed = 6,  /* Every peer has agreed, so the call needs no more of their callers. */
  JaxXhost_Drained = 7, /* No source that has been supplied so far is read any more. */
  JaxXhost_Bound = 8    /* It has its memory, or its refusal. */
} JaxXhost_Stage;

/* Add to a stage to have the wait give up early while Session_Collect has a call to bind. */
#define JAX_XHOST_UNLESS_MET 0x100

/* The staged sources that go to one peer, or the staged destinations that come from one. */
typedef struct JaxXhost_Staging {
  int32_t peer; /* This process, for copies. */
  bool sources;
  void* data;       /* Optional: the memory for the `next` that the last call gave. */
  uint64_t emptied; /* Of destinations: the bytes that the caller has taken out. They end at all. */
  int64_t next;     /* out: the first number that lacks memory; 0 until agreed, -1 if none does. */
  uint64_t through; /* out: the memory of this many bytes has been read, or filled. */
} JaxXhost_Staging;

/* A call with a `side` is also reported, with neither flag, when it is Met and yet to be bound. So
 * is a staged call, when it may be lent memory and whenever a good part of that is through. */
typedef struct JaxXhost_Report {
  uint64_t user_id;
  bool failed;
  bool released; /* A call that fails before it is released is reported twice. */
} JaxXhost_Report;

typedef enum {
  JaxXhost_NoticeClosed = 0,
  JaxXhost_NoticeReports = 1, /* Session_Collect has something. */
  JaxXhost_NoticeDebug = 2,
  JaxXhost_NoticeWarning = 3,
  JaxXhost_NoticeNote = 4, /* From a peer's Session_SendNote. */
  JaxXhost_NoticePeerLost = 5
} JaxXhost_NoticeKind;

typedef void (*JaxXhost_TextCallback)(void* context, JaxXhost_Bytes text);

typedef struct JaxXhost_Extension {
  /* As in PJRT_Extension_Base. */
  size_t struct_size;
  int32_t type;
  const void* next;

  int32_t abi_version;
  int32_t protocol_version;

  void (*Error_Destroy)(JaxXhost_Error* error);

  /* Waits for no peer. */
  JaxXhost_Error* (*Session_Create)(JaxXhost_Session_Create_Args* args);
  /* Refuses later calls, cancels unmatched receives, and waits up to `seconds` for the rest to end
   * under their timeouts. Returns whether they have. */
  bool (*Session_Flush)(JaxXhost_Session* session, double seconds);
  /* Cancels every transfer, says goodbye to the peers and ends the threads. */
  void (*Session_Close)(JaxXhost_Session* session);
  /* Flushes and closes. No other thread may be in a call on the session: Session_Close makes such
   * calls return. Events may outlive their session. */
  void (*Session_Destroy)(JaxXhost_Session* session);

  /* Copies its arguments, starts the transfers and returns. Errors after that land on events. */
  JaxXhost_Error* (*CrossHostTransferBuffers)(JaxXhost_Transfer_Args* args);

  /* Waits up to `seconds` (0 polls; infinity is allowed) for a JaxXhost_Stage, driving the I/O
   * meanwhile. An error sets *reached, and means that no destination is written any more. */
  JaxXhost_Error* (*Event_Await)(JaxXhost_Event* event, int32_t stage, double seconds,
                                 bool* reached);
  void (*Event_Progress)(JaxXhost_Event* event, uint64_t* bytes_done, uint64_t* bytes_total);
  /* Cancels the event's whole call, if no byte of it has moved. */
  bool (*Event_Cancel)(JaxXhost_Event* event);
  /* Cancels nothing. */
  void (*Event_Destroy)(JaxXhost_Event* event);

  /* The error that a call on one of these channels would meet, or null. */
  JaxXhost_Error* (*Session_Check)(JaxXhost_Session* session, const JaxXhost_Channel* channels,
                                   size_t num_channels, JaxXhost_Bytes tag);
  /* Moves up to `capacity` reports out and returns their count. Sets *troubled once
   * Session_Check can fail. */
  size_t (*Session_Collect)(JaxXhost_Session* session, JaxXhost_Report* reports, size_t capacity,
                            bool* troubled);
  /* Blocks until there is a notice, and returns its JaxXhost_NoticeKind. */
  int32_t (*Session_NextNotice)(JaxXhost_Session* session, int32_t* peer,
                                JaxXhost_TextCallback text, void* context);
  /* Waits up to `seconds` until Session_NextNotice would not block, and says whether that is so.
   * With `drive` it drives the I/O meanwhile, which spares a short wait two thread hops. */
  bool (*Session_AwaitNotice)(JaxXhost_Session* session, double seconds, bool drive);
  /* Queues bytes for a peer's Session_NextNotice, in order. */
  JaxXhost_Error* (*Session_SendNote)(JaxXhost_Session* session, int32_t peer, JaxXhost_Bytes note);
  /* Counters, tallies, transports, and pending and recent transfers, as JSON. */
  void (*Session_Stats)(JaxXhost_Session* session, JaxXhost_TextCallback json, void* context);
  /* The address that such a session would choose and which transports it could use, as JSON. */
  JaxXhost_Error* (*Probe)(const JaxXhost_Session_Create_Args* args, JaxXhost_TextCallback json,
                           void* context);

  /* An idle CUstream, to gather one call's dependencies on. It stays the session's. */
  JaxXhost_Error* (*Session_IdleStream)(JaxXhost_Session* session, int64_t device, void** stream);
  /* Once Received: tells hand_back_handler that this event's call fills these buffers. */
  JaxXhost_Error* (*Event_ExpectHandBack)(JaxXhost_Event* event, void* const* addresses,
                                          size_t count);
  /* An XLA FFI handler that makes its stream wait for the calls that fill its arguments. */
  void* hand_back_handler;

  /* Since version 2. */
  /* Gives a bind_later call its memory, or its refusal. Of `args` it reads the dependencies, specs,
   * cuda, description, pages, ties, refusal and if_peer_side. It does nothing to a bound or
   * released call. */
  JaxXhost_Error* (*Event_Bind)(JaxXhost_Event* event, const JaxXhost_Transfer_Args* args);
  /* Fails a call that is not released yet, however far it has come, with a JaxXhost_Code. */
  void (*Event_Fail)(JaxXhost_Event* event, int32_t code, const char* message);
  /* Once Met, and until it is bound: the longest `side` that the peers passed. */
  void (*Event_PeerSide)(JaxXhost_Event* event, JaxXhost_TextCallback side, void* context);
  /* Appends to the addresses of a bound call's JaxXhost_Supplied sources. They must stay valid
   * until JaxXhost_Drained. The dependencies are JaxXhost_SendAfterStream ones. It does nothing to
   * a call that has no such sources. */
  JaxXhost_Error* (*Event_Supply)(JaxXhost_Event* event, void* const* addresses, size_t count,
                                  const JaxXhost_Dependency* dependencies, size_t num_dependencies);
  /* Lends memory to a bound call's JaxXhost_Staged ends, in order, until it is `through` or the
   * call is released. A sender sends no more than its receiver has been lent memory for. */
  JaxXhost_Error* (*Event_Lend)(JaxXhost_Event* event, JaxXhost_Staging* staging);

  /* Since version 3. */
  /* Gives `card`, which tells the guests how to reach this process. It holds keys. */
  JaxXhost_Error* (*Session_Join)(JaxXhost_Join_Args* args, JaxXhost_TextCallback card,
                                  void* context);
  /* Gives a joined session the card of each guest, and dials them. Calls may start earlier. */
  JaxXhost_Error* (*Session_Introduce)(JaxXhost_Session* joined, const JaxXhost_Bytes* cards,
                                       size_t num_cards);
  /* Gives a side_later call its side, and its size as in expected_bytes. Then bind it. */
  JaxXhost_Error* (*Event_Describe)(JaxXhost_Event* event, JaxXhost_Bytes side,
                                    uint64_t expected_bytes);
} JaxXhost_Extension;

/* The table alone, without a PJRT plugin behind it. */
const JaxXhost_Extension* JaxXhost_GetExtension(void);

#ifdef __cplusplus
}
#endif

#endif /* JAX_XHOST_EXTENSION_H_ */
