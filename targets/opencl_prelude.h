/* What generated OpenCL kernels call. It needs OpenCL C 1.2, and f64 only for a model whose inputs have it. */
#pragma OPENCL FP_CONTRACT OFF
#define OPSETC_INLINE static inline
typedef long int64_t;
typedef ulong uint64_t;

OPSETC_INLINE float opsetc_from_float16(ushort bits) { return vload_half(0, (const __private half *)&bits); }

OPSETC_INLINE ushort opsetc_float32_to_float16(float x) {
  ushort bits;
  vstore_half_rte(x, 0, (__private half *)&bits);
  return bits;
}

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
/* Rounding to odd on the way keeps the second rounding right. */
OPSETC_INLINE ushort opsetc_float64_to_float16(double x) {
  float nearest = (float)x;
  uint truncated = as_uint(nearest) - (fabs((double)nearest) > fabs(x));
  return opsetc_float32_to_float16(as_float(truncated | (nearest != x)));
}
#endif

OPSETC_INLINE int opsetc_dot_bytes(int a, int b, int sum) {
  int4 products = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
  return sum + products.x + products.y + products.z + products.w;
}

/* The op RoundedProduct, in integers: the product is rounded to 53 bits as f64's is, and then to a whole number. */
OPSETC_INLINE int opsetc_rounded_product(long x, long factor) {
  int zeros = clz(abs(x) | 1);
  ulong a = abs(x) << zeros, b = (ulong)factor << 11 | 1ul << 63, product = mul_hi(a, b) | (a * b != 0), limit = 1 << 30;
  int dropped = 10 + (product >> 63), shift = 1022 + zeros - (int)(factor >> 52 & 0x7FF) - dropped;
  ulong kept = product >> dropped;
  kept += product - (kept << dropped) + (kept & 1) > 1ul << (dropped - 1);
  int size = !x || shift > 54 ? 0 : shift < 1 ? limit : min(((kept >> (shift - 1)) + 1) >> 1, limit);
  return (x ^ factor) < 0 ? -size : size;
}

/* The runtime says whether the device has the instruction. Without it, `fma` is a slow subroutine. */
#ifdef OPSETC_HAS_FMA
#define opsetc_multiply_add_float32(a, b, c) fma(a, b, c)
#else
#define opsetc_multiply_add_float32(a, b, c) ((a) * (b) + (c))
#endif
#define opsetc_quick_exp2(x) exp2(x)
#define opsetc_opaque(x) (x)
#define opsetc_barrier() barrier(CLK_LOCAL_MEM_FENCE)
#define opsetc_block_size() ((int)get_local_size(0))
#define opsetc_move_quad(to, from) vstore4(vload4(0, from), 0, to)
#define opsetc_with_second_byte(word, n, x) as_float(as_uint((float)(x)) | ((uint)(word) >> 8 * (n) & 0xFF) << 8)
#define opsetc_bits_of_float32(x) as_uint((float)(x))
#define opsetc_float32_of_bits(x) as_float((uint)(x))
#define opsetc_bits_of_float64(x) as_ulong((double)(x))
#define opsetc_float64_of_bits(x) as_double((ulong)(x))
