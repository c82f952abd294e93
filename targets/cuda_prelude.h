/* What generated CUDA kernels call. It includes nothing, so NVRTC needs no headers. */
#ifdef __CUDACC__
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long long uint64_t;
#define OPSETC_INLINE static __device__ __forceinline__

OPSETC_INLINE float opsetc_from_float16(ushort bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

OPSETC_INLINE ushort opsetc_float32_to_float16(float x) {
  ushort bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

OPSETC_INLINE ushort opsetc_float64_to_float16(double x) {
  ushort bits;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x));
  return bits;
}

/* One instruction, within 2 units in the last place. A subnormal result becomes 0. */
OPSETC_INLINE float opsetc_quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/* NVRTC would split a float4 and join it again, in a way that changes from one compilation to the next. */
template <class T> OPSETC_INLINE void opsetc_move_quad(T *to, const T *from) {
  if constexpr (sizeof(T) == 4) *(__int128 *)to = *(const __int128 *)from;
  else if constexpr (sizeof(T) == 2) *(uint64_t *)to = *(const uint64_t *)from;
  else *(uint *)to = *(const uint *)from;
}

template <class T> OPSETC_INLINE T opsetc_opaque(T x) {
  if constexpr (sizeof x == 4) asm("" : "+r"(x));
  else asm("" : "+l"(x));
  return x;
}

#if __CUDA_ARCH__ >= 800
/* To shared memory. What lies beyond `size` bytes is not read, and becomes 0. */
#define OPSETC_COPY(name, cache, bytes) \
  OPSETC_INLINE void opsetc_copy_##name(void *to, const void *from, int size) { \
    asm volatile("cp.async." #cache ".shared.global [%0], [%1], " #bytes ", %2;" \
                 :: "r"((uint)__cvta_generic_to_shared(to)), "l"(from), "r"(size) : "memory"); \
  }
OPSETC_COPY(word, ca, 4)
OPSETC_COPY(quad, ca, 16)
OPSETC_COPY(quad_once, cg, 16)
#define opsetc_commit_copies() asm volatile("cp.async.commit_group;" ::: "memory")
#define opsetc_wait_for_copies(but) asm volatile("cp.async.wait_group " #but ";" ::: "memory")

/* The results of these, and the operands of the products that follow, each hold the bits of two floats of 16. */
#define OPSETC_PAIR(name, conversion) \
  OPSETC_INLINE float opsetc_##name(float first, float second) { \
    uint bits; \
    asm("cvt." conversion ".f32 %0, %2, %1;" : "=r"(bits) : "f"(first), "f"(second)); \
    return __uint_as_float(bits); \
  }
OPSETC_PAIR(float16_pair, "rn.f16x2")
OPSETC_PAIR(bfloat16_pair, "rn.bf16x2")
OPSETC_PAIR(finite_bfloat16_pair, "rn.satfinite.bf16x2")

#define OPSETC_MMA_FLOATS(name, type) \
  OPSETC_INLINE void opsetc_mma_##name(float *sums, float a0, float a1, float a2, float a3, float b0, float b1) { \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
                 : "r"(__float_as_uint(a0)), "r"(__float_as_uint(a1)), "r"(__float_as_uint(a2)), "r"(__float_as_uint(a3)), \
                   "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1))); \
  }
OPSETC_MMA_FLOATS(float16, f16)
OPSETC_MMA_FLOATS(bfloat16, bf16)

/* Lane 8m + r names the quad that is row r of matrix m. Lane 4g + t gets word t of row g of each matrix, or of the
   transpose of its 8x8 halves. */
#define OPSETC_LOAD_MATRICES(name, form) \
  template <class T> OPSETC_INLINE void opsetc_load_##name(T *words, const void *row) { \
    uint bits[4]; \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(bits[0]), "=r"(bits[1]), "=r"(bits[2]), "=r"(bits[3]) \
                 : "r"((uint)__cvta_generic_to_shared(row)) : "memory"); \
    for (int i = 0; i < 4; i++) memcpy(words + i, bits + i, 4); \
  }
OPSETC_LOAD_MATRICES(matrices, "")
OPSETC_LOAD_MATRICES(transposed_matrices, ".trans")

#define OPSETC_MMA_BYTES(name, type) \
  OPSETC_INLINE void opsetc_mma_##name(int *sums, int a0, int a1, int a2, int a3, int b0, int b1) { \
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." #type ".s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
                 : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3]) \
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1)); \
  }
OPSETC_MMA_BYTES(int8, s8)
OPSETC_MMA_BYTES(uint8, u8)
#endif
#endif

#define opsetc_multiply_add_float32(a, b, c) fma(a, b, c)
#define opsetc_barrier() __syncthreads()
#define opsetc_block_size() ((int)blockDim.x)
#define opsetc_exchange(x, distance) __shfl_xor_sync(0xffffffffu, x, distance)
#define opsetc_dot_bytes(a, b, sum) __dp4a((int)(a), (int)(b), (int)(sum))
#define opsetc_with_second_byte(word, n, x) __uint_as_float(__byte_perm(word, __float_as_uint(x), 0x7604 | (n) << 4))
#define opsetc_bits_of_float32(x) __float_as_uint(x)
#define opsetc_float32_of_bits(x) __uint_as_float(x)
#define opsetc_bits_of_float64(x) ((uint64_t)__double_as_longlong(x))
#define opsetc_float64_of_bits(x) __longlong_as_double((int64_t)(x))
