// Compile-time comparisons between one of our declarations and the real one.
#pragma once

#include <cstddef>
#include <type_traits>

// Our spelling of a real type. Each check specialises it for the structs that it declares.
template <typename Real>
struct Spelling {
  using type = Real;
};

template <typename Real>
using Ours = typename Spelling<Real>::type;

template <typename Real>
  requires(std::is_enum_v<Real> && !std::is_const_v<Real> && sizeof(Real) == sizeof(int))
struct Spelling<Real> {
  using type = int;
};

template <typename Real>
struct Spelling<const Real> {
  using type = const Ours<Real>;
};

template <typename Real>
struct Spelling<Real*> {
  using type = Ours<Real>*;
};

template <typename Result, typename... Parameters>
struct Spelling<Result(Parameters...)> {
  using type = Ours<Result>(Ours<Parameters>...);
};

#define WE_SPELL(real, ...)   \
  template <>                 \
  struct Spelling<real> {     \
    using type = __VA_ARGS__; \
  }

#define SAME_SIZE(ours, real) \
  static_assert(sizeof(ours) == sizeof(real) && alignof(ours) == alignof(real))

#define SAME_FIELD(ours, our_field, real, real_field)                      \
  static_assert(offsetof(ours, our_field) == offsetof(real, real_field) && \
                sizeof(static_cast<ours*>(nullptr)->our_field) ==          \
                    sizeof(static_cast<real*>(nullptr)->real_field))

// A field of the same name, place and type.
#define SAME_MEMBER(ours, real, field)  \
  SAME_FIELD(ours, field, real, field); \
  static_assert(std::is_same_v<decltype(ours::field), Ours<decltype(real::field)>>)

#define SAME_VALUE(ours, real) \
  static_assert(static_cast<long long>(ours) == static_cast<long long>(real))
