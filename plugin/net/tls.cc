#include "net/tls.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdlib>
#include <thread>

#include "base/text.h"
#include "net/openssl.h"

namespace xhost {
namespace {

constexpr char kSuiteName[] = "TLS_AES_256_GCM_SHA384";
constexpr unsigned char kSuiteId[] = {0x13, 0x02};
constexpr unsigned char kKeyName[] = "jax_xhost";
constexpr size_t kRecordBytes = 16 << 10;
// AES-GCM is safe for about 2^24 records under one key, and OpenSSL does not change keys unasked.
constexpr size_t kRecordsPerKey = 1 << 16;
// Fetched from the source at once. More saves system calls; less stays in the cache.
constexpr size_t kCiphertextAhead = 128 << 10;

// Permission to call OpenSSL, for a scope.
//
// OpenSSL frees its tables in an exit handler, unless its first user in the process opts out, and
// Python's hashlib does not. Python closes its sessions before that, but a C program may exit with
// one open. So our own handler, which runs first, waits for calls under way and refuses later ones.
class Permit {
 public:
  Permit() { ++holders_; }
  Permit(const Permit&) = delete;
  ~Permit() { --holders_; }

  Failure Check() const {
    if (!exiting_) return {};
    return Error{JaxXhost_Cancelled, "the process is exiting"};
  }

  // Call it after OpenSSL has been initialised, since exit handlers run last to first.
  static void RevokeAtExit() {
    static const pid_t owner = getpid();
    std::atexit([] {
      exiting_ = true;
      // A forked child has the count, but not the threads that would bring it down.
      while (holders_ > 0 && getpid() == owner) std::this_thread::yield();
    });
  }

 private:
  static inline std::atomic<int> holders_{0};
  static inline std::atomic<bool> exiting_{false};
};

}  // namespace

// Made once, and kept for the life of the process.
struct Tls::Library : openssl::Table {
  ssl_ctx_st* context;
  bio_method_st* pipe;

  static Result<Library>& Loaded() {
    static auto* library = new Result<Library>(Open());
    return *library;
  }
  static Library& Get() { return *Loaded(); }

  static Result<Library> Open() {
    constexpr char kCure[] = "; encryption needs OpenSSL 3, such as Debian's package libssl3";
    void* handle = dlopen("libssl.so.3", RTLD_NOW);
    if (!handle) return Error{JaxXhost_System, Cat(dlerror(), kCure)};
    Library made{};
#define XHOST_OPENSSL_RESOLVE(name, ...)                                   \
  made.name = reinterpret_cast<decltype(made.name)>(dlsym(handle, #name)); \
  if (!made.name) return Error{JaxXhost_System, Cat("libssl.so.3 lacks " #name, kCure)};
    XHOST_OPENSSL_FUNCTIONS(XHOST_OPENSSL_RESOLVE)
    if (!made.SetUp()) return Error{JaxXhost_System, Cat("OpenSSL refuses ", kSuiteName, kCure)};
    return made;
  }

  bool SetUp() {
    if (!OPENSSL_init_ssl(openssl::kNoAtExit, nullptr)) return false;
    Permit::RevokeAtExit();
    context = SSL_CTX_new(TLS_method());
    pipe = BIO_meth_new(openssl::kSourceSink, "jax_xhost");
    if (!context || !pipe) return false;
    BIO_meth_set_read(pipe, Pull);
    BIO_meth_set_write(pipe, [](bio_st* bio, const char* bytes, int size) {
      Owner(bio).output.append(bytes, size);
      return size;
    });
    BIO_meth_set_ctrl(
        pipe, [](bio_st*, int command, long, void*) -> long { return command == openssl::kFlush; });
    SSL_CTX_set_psk_use_session_callback(context, OfferKey);
    SSL_CTX_set_psk_find_session_callback(context, FindKey);
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_ctrl(context, openssl::kSetReadAhead, 1, nullptr);
    SSL_CTX_set_default_read_buffer_len(context, kCiphertextAhead);
    return SSL_CTX_ctrl(context, openssl::kSetMinVersion, openssl::kTls13, nullptr) &&
           SSL_CTX_set_ciphersuites(context, kSuiteName);
  }

  static Tls& Owner(bio_st* bio) { return *static_cast<Tls*>(Get().BIO_get_data(bio)); }

  static int Pull(bio_st* bio, char* into, int size) {
    Tls& tls = Owner(bio);
    if (size_t count = tls.source_({into, static_cast<size_t>(size)})) return count;
    tls.starved_ = true;
    Get().BIO_set_flags(bio, openssl::kWantsToRead);
    return -1;
  }

  // OpenSSL takes a pre-shared key in the form of a session to resume.
  static int FindKey(ssl_st* ssl, const unsigned char*, size_t, ssl_session_st** out) {
    Library& api = Get();
    const std::string& key = Owner(api.SSL_get_rbio(ssl)).key_;
    const ssl_cipher_st* suite = api.SSL_CIPHER_find(ssl, kSuiteId);
    ssl_session_st* session = api.SSL_SESSION_new();
    bool made = suite && session && api.SSL_SESSION_set_cipher(session, suite) &&
                api.SSL_SESSION_set_protocol_version(session, openssl::kTls13) &&
                api.SSL_SESSION_set1_master_key(
                    session, reinterpret_cast<const unsigned char*>(key.data()), key.size());
    made ? void(*out = session) : api.SSL_SESSION_free(session);
    return made;
  }

  static int OfferKey(ssl_st* ssl, const evp_md_st*, const unsigned char** name, size_t* size,
                      ssl_session_st** out) {
    *name = kKeyName;
    *size = sizeof kKeyName - 1;
    return FindKey(ssl, *name, *size, out);
  }
};

Failure Tls::Load() { return Library::Loaded() ? Failure() : Library::Loaded().error(); }

Result<std::unique_ptr<Tls>> Tls::Start(std::string key, bool dialer, Source source) {
  XHOST_TRY(Load());
  Permit permit;
  XHOST_TRY(permit.Check());
  Library& api = Library::Get();
  std::unique_ptr<Tls> tls(new Tls(std::move(key), std::move(source)));
  tls->ssl_ = api.SSL_new(api.context);
  bio_st* bio = tls->ssl_ ? api.BIO_new(api.pipe) : nullptr;
  if (!bio) return tls->Fail();
  api.BIO_set_data(bio, tls.get());
  api.SSL_set_bio(tls->ssl_, bio, bio);
  // A listener could ignore the key and show a certificate instead. We trust none.
  if (dialer) api.SSL_set_verify(tls->ssl_, openssl::kVerifyPeer, nullptr);
  (dialer ? api.SSL_set_connect_state : api.SSL_set_accept_state)(tls->ssl_);
  return tls;
}

Tls::~Tls() {
  Permit permit;
  if (!permit.Check()) Library::Get().SSL_free(ssl_);
}

// Leaves this thread's error queue empty, as Python's ssl module shares it.
Error Tls::Fail() {
  Library& api = Library::Get();
  const char* reason = api.ERR_reason_error_string(api.ERR_peek_error());
  api.ERR_clear_error();
  failure_ =
      Error{JaxXhost_Mismatch, Cat("TLS failed (", reason ? reason : "no reason given",
                                   "), so the bytes were altered on the way or the key is wrong")};
  return *failure_;
}

Result<size_t> Tls::Read(std::span<char> into) {
  if (failure_) return *failure_;
  Permit permit;
  if ((failure_ = permit.Check())) return *failure_;
  Library& api = Library::Get();
  starved_ = false;
  int count = api.SSL_read(ssl_, into.data(), std::min<size_t>(into.size(), INT_MAX));
  if (count <= 0 && !starved_) return Fail();
  if (!ready_ && api.SSL_is_init_finished(ssl_)) {
    // Only a handshake that resumed our session has used the key.
    if (!api.SSL_session_reused(ssl_)) {
      failure_ = Error{JaxXhost_Mismatch, "TLS failed: the peer did not prove that it has the key"};
      return *failure_;
    }
    ready_ = true;
  }
  return static_cast<size_t>(std::max(count, 0));
}

Failure Tls::Write(std::span<const char> bytes) {
  Permit permit;
  if (!failure_) failure_ = permit.Check();
  Library& api = Library::Get();
  while (!bytes.empty() && !failure_) {
    int size = std::min(bytes.size(), kRecordBytes);
    bool worn = ++records_ % kRecordsPerKey == 0;
    if ((worn && !api.SSL_key_update(ssl_, openssl::kUpdateOwnKey)) ||
        api.SSL_write(ssl_, bytes.data(), size) != size) {
      Fail();
    }
    bytes = bytes.subspan(size);
  }
  return failure_;
}

}  // namespace xhost
