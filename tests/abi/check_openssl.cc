// Compiles only if plugin/net/openssl.h agrees with OpenSSL's own headers.
#include <openssl/err.h>
#include <openssl/ssl.h>

#include <type_traits>

#include "net/openssl.h"

#define SAME_VALUE(name, theirs, value) static_assert(xhost::openssl::name == (theirs));
XHOST_OPENSSL_CONSTANTS(SAME_VALUE)

#define SAME_TYPE(name, ...) \
  static_assert(std::is_same_v<decltype(xhost::openssl::Table::name), decltype(&::name)>);
XHOST_OPENSSL_FUNCTIONS(SAME_TYPE)
