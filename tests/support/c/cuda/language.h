// CUDA C++ for g++. It takes the place of NVRTC's built-ins, and of the prelude's part for __CUDACC__.
#include "device.h"

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long long uint64_t;

#define OPSETC_INLINE static inline
#define __global__ static
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared")))
#define alignas(n) __attribute__((aligned(n)))
extern "C" __attribute__((visibility("hidden"))) char __start_shared[], __stop_shared[];
__shared__ __attribute__((used)) char never_empty;

// With -fsanitize=thread, g++ calls these before each access. They take the place of that sanitiser's library.
#define WATCH(name, bytes, is_write, ...) \
  extern "C" __attribute__((visibility("hidden"), no_sanitize("thread"), used)) void __tsan_##name(void *at, ##__VA_ARGS__) { \
    if (__start_shared <= at && at < __stop_shared) stand_in_access(at, bytes, is_write); \
  }
#define WATCH_SIZE(n) WATCH(read##n, n, false) WATCH(write##n, n, true)
WATCH_SIZE(1) WATCH_SIZE(2) WATCH_SIZE(4) WATCH_SIZE(8) WATCH_SIZE(16)
WATCH(read_range, bytes, false, long bytes) WATCH(write_range, bytes, true, long bytes)
extern "C" __attribute__((visibility("hidden"), no_sanitize("thread"), used)) void __tsan_init() {}

#define OVERLOADS(name) \
  template <class... T> static inline float name(float x, T... rest) { return __builtin_##name##f(x, rest...); } \
  template <class... T> static inline double name(double x, T... rest) { return __builtin_##name(x, rest...); }
OVERLOADS(acos) OVERLOADS(acosh) OVERLOADS(asin) OVERLOADS(asinh) OVERLOADS(atan) OVERLOADS(atan2) OVERLOADS(atanh)
OVERLOADS(ceil) OVERLOADS(copysign) OVERLOADS(cos) OVERLOADS(cosh) OVERLOADS(erf) OVERLOADS(erfc) OVERLOADS(exp)
OVERLOADS(exp2) OVERLOADS(expm1) OVERLOADS(fabs) OVERLOADS(floor) OVERLOADS(fma) OVERLOADS(fmax) OVERLOADS(fmod) OVERLOADS(hypot)
OVERLOADS(log) OVERLOADS(log1p) OVERLOADS(log2) OVERLOADS(pow) OVERLOADS(rint) OVERLOADS(round) OVERLOADS(sin)
OVERLOADS(sinh) OVERLOADS(sqrt) OVERLOADS(tan) OVERLOADS(tanh) OVERLOADS(trunc)

static inline uint __float_as_uint(float x) { return __builtin_bit_cast(uint, x); }
static inline float __uint_as_float(uint x) { return __builtin_bit_cast(float, x); }
static inline int64_t __double_as_longlong(double x) { return __builtin_bit_cast(int64_t, x); }
static inline double __longlong_as_double(int64_t x) { return __builtin_bit_cast(double, x); }
static inline float opsetc_quick_exp2(float x) { return x < -126 ? 0 : exp2(x); }
static inline float opsetc_from_float16(ushort bits) { return __builtin_bit_cast(_Float16, bits); }
static inline ushort opsetc_float32_to_float16(float x) { return __builtin_bit_cast(ushort, (_Float16)x); }
static inline ushort opsetc_float64_to_float16(double x) { return __builtin_bit_cast(ushort, (_Float16)x); }

static inline float opsetc_float16_pair(float first, float second) {
  return __uint_as_float(opsetc_float32_to_float16(first) | (uint)opsetc_float32_to_float16(second) << 16);
}

static inline float opsetc_bfloat16_pair(float first, float second) {
  auto rounded = [](float x) { return x != x ? 0x7FFF : (__float_as_uint(x) + 0x7FFF + (__float_as_uint(x) >> 16 & 1)) >> 16; };
  return __uint_as_float(rounded(first) | rounded(second) << 16);
}

static inline float opsetc_finite_bfloat16_pair(float first, float second) {
  auto saturated = [](float x) { return fabs(x) > 0x1.FEp127f ? copysign(0x1.FEp127f, x) : x; };
  return opsetc_bfloat16_pair(saturated(first), saturated(second));
}

template <class T> static inline void opsetc_move_quad(T *to, const T *from) {
  if (sizeof(T) == 4 && stand_in_counts_conflicts) stand_in_touch(to), stand_in_touch(from);
  if (sizeof(T) == 4) *(__int128 *)to = *(const __int128 *)from;
  else if (sizeof(T) == 2) *(uint64_t *)to = *(const uint64_t *)from;
  else *(uint *)to = *(const uint *)from;
}

#define opsetc_opaque(x) (x)
#define opsetc_copy_word(to, from, size) stand_in_copy(to, from, 4, size)
#define opsetc_copy_quad(to, from, size) stand_in_copy(to, from, 16, size)
#define opsetc_copy_quad_once opsetc_copy_quad
#define opsetc_commit_copies stand_in_commit_copies
#define opsetc_wait_for_copies stand_in_wait_for_copies

static inline uint __byte_perm(uint low, uint high, uint selectors) {
  uint result = 0;
  for (int i = 0; i < 4; i++) result |= (((uint64_t)high << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

static inline int __dp4a(int a, int b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum = (uint)sum + (int8_t)(a >> shift) * (int8_t)(b >> shift);
  return sum;
}

#define __syncthreads() stand_in_meet(BARRIER, __LINE__, nullptr)
#define __shfl_xor_sync(mask, x, distance) shuffle<mask>(__LINE__, x, distance)
#define opsetc_load_matrices(...) load_in_warp(LOAD_MATRICES, __LINE__, __VA_ARGS__)
#define opsetc_load_transposed_matrices(...) load_in_warp(LOAD_TRANSPOSED_MATRICES, __LINE__, __VA_ARGS__)
#define opsetc_mma_float16(...) multiply_in_warp(MMA_F16, __LINE__, __VA_ARGS__)
#define opsetc_mma_bfloat16(...) multiply_in_warp(MMA_BF16, __LINE__, __VA_ARGS__)
#define opsetc_mma_int8(...) multiply_in_warp(MMA_S8, __LINE__, __VA_ARGS__)
#define opsetc_mma_uint8(...) multiply_in_warp(MMA_U8, __LINE__, __VA_ARGS__)

template <uint mask, class T> static T shuffle(int line, T x, int distance) {
  static_assert(mask == ~0u, "only whole warps are modelled");
  Lane lane = {0, distance};
  __builtin_memcpy(&lane.value, &x, sizeof x);
  stand_in_meet(SHUFFLE, line, &lane);
  __builtin_memcpy(&x, &lane.value, sizeof x);
  return x;
}

template <class T>
__attribute__((noinline)) static void multiply_in_warp(Meeting kind, int line, T *sums, T a0, T a1, T a2, T a3, T b0, T b1) {
  auto bits = [](T x) { return __builtin_bit_cast(uint, x); };
  Lane lane = {0, 0, {bits(a0), bits(a1), bits(a2), bits(a3)}, {bits(b0), bits(b1)}, sums};
  stand_in_meet(kind, line, &lane);
}

__attribute__((noinline)) static void load_in_warp(Meeting kind, int line, void *words, const void *row) {
  Lane lane = {.results = words, .row = row};
  if (stand_in_counts_conflicts) stand_in_touch(row);
  stand_in_meet(kind, line, &lane);
}
