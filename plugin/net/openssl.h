// What we use of OpenSSL 3, which is loaded at run time so that nobody needs it to build.
// tests/abi/test_openssl.py compares these declarations with the real headers.
#pragma once

#include <cstddef>
#include <cstdint>

struct bio_method_st;
struct bio_st;
struct evp_md_st;
struct ossl_init_settings_st;
struct ssl_cipher_st;
struct ssl_ctx_st;
struct ssl_method_st;
struct ssl_session_st;
struct ssl_st;
struct x509_store_ctx_st;

namespace xhost::openssl {

using OfferKey = int (*)(ssl_st*, const evp_md_st*, const unsigned char**, size_t*,
                         ssl_session_st**);
using FindKey = int (*)(ssl_st*, const unsigned char*, size_t, ssl_session_st**);

// Our name, OpenSSL's, and the value.
#define XHOST_OPENSSL_CONSTANTS(X)                       \
  X(kNoAtExit, OPENSSL_INIT_NO_ATEXIT, 0x80000)          \
  X(kTls13, TLS1_3_VERSION, 0x304)                       \
  X(kSetReadAhead, SSL_CTRL_SET_READ_AHEAD, 41)          \
  X(kSetMinVersion, SSL_CTRL_SET_MIN_PROTO_VERSION, 123) \
  X(kVerifyPeer, SSL_VERIFY_PEER, 1)                     \
  X(kUpdateOwnKey, SSL_KEY_UPDATE_NOT_REQUESTED, 0)      \
  X(kSourceSink, BIO_TYPE_SOURCE_SINK, 0x400)            \
  X(kFlush, BIO_CTRL_FLUSH, 11)                          \
  X(kWantsToRead, BIO_FLAGS_READ | BIO_FLAGS_SHOULD_RETRY, 9)

// The name, the result and the parameters.
#define XHOST_OPENSSL_FUNCTIONS(X)                                                   \
  X(OPENSSL_init_ssl, int, uint64_t, const ossl_init_settings_st*)                   \
  X(ERR_peek_error, unsigned long)                                                   \
  X(ERR_reason_error_string, const char*, unsigned long)                             \
  X(ERR_clear_error, void)                                                           \
  X(BIO_meth_new, bio_method_st*, int, const char*)                                  \
  X(BIO_meth_set_read, int, bio_method_st*, int (*)(bio_st*, char*, int))            \
  X(BIO_meth_set_write, int, bio_method_st*, int (*)(bio_st*, const char*, int))     \
  X(BIO_meth_set_ctrl, int, bio_method_st*, long (*)(bio_st*, int, long, void*))     \
  X(BIO_new, bio_st*, const bio_method_st*)                                          \
  X(BIO_set_data, void, bio_st*, void*)                                              \
  X(BIO_get_data, void*, bio_st*)                                                    \
  X(BIO_set_flags, void, bio_st*, int)                                               \
  X(TLS_method, const ssl_method_st*)                                                \
  X(SSL_CTX_new, ssl_ctx_st*, const ssl_method_st*)                                  \
  X(SSL_CTX_ctrl, long, ssl_ctx_st*, int, long, void*)                               \
  X(SSL_CTX_set_ciphersuites, int, ssl_ctx_st*, const char*)                         \
  X(SSL_CTX_set_num_tickets, int, ssl_ctx_st*, size_t)                               \
  X(SSL_CTX_set_default_read_buffer_len, void, ssl_ctx_st*, size_t)                  \
  X(SSL_CTX_set_psk_use_session_callback, void, ssl_ctx_st*, OfferKey)               \
  X(SSL_CTX_set_psk_find_session_callback, void, ssl_ctx_st*, FindKey)               \
  X(SSL_CIPHER_find, const ssl_cipher_st*, ssl_st*, const unsigned char*)            \
  X(SSL_SESSION_new, ssl_session_st*)                                                \
  X(SSL_SESSION_free, void, ssl_session_st*)                                         \
  X(SSL_SESSION_set1_master_key, int, ssl_session_st*, const unsigned char*, size_t) \
  X(SSL_SESSION_set_cipher, int, ssl_session_st*, const ssl_cipher_st*)              \
  X(SSL_SESSION_set_protocol_version, int, ssl_session_st*, int)                     \
  X(SSL_new, ssl_st*, ssl_ctx_st*)                                                   \
  X(SSL_free, void, ssl_st*)                                                         \
  X(SSL_set_bio, void, ssl_st*, bio_st*, bio_st*)                                    \
  X(SSL_get_rbio, bio_st*, const ssl_st*)                                            \
  X(SSL_set_verify, void, ssl_st*, int, int (*)(int, x509_store_ctx_st*))            \
  X(SSL_set_connect_state, void, ssl_st*)                                            \
  X(SSL_set_accept_state, void, ssl_st*)                                             \
  X(SSL_is_init_finished, int, const ssl_st*)                                        \
  X(SSL_session_reused, int, const ssl_st*)                                          \
  X(SSL_key_update, int, ssl_st*, int)                                               \
  X(SSL_read, int, ssl_st*, void*, int)                                              \
  X(SSL_write, int, ssl_st*, const void*, int)

#define XHOST_OPENSSL_CONSTANT(name, theirs, value) inline constexpr int name = value;
XHOST_OPENSSL_CONSTANTS(XHOST_OPENSSL_CONSTANT)

struct Table {
#define XHOST_OPENSSL_MEMBER(name, result, ...) result (*name)(__VA_ARGS__);
  XHOST_OPENSSL_FUNCTIONS(XHOST_OPENSSL_MEMBER)
};

}  // namespace xhost::openssl
