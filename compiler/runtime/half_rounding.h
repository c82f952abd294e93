/* On x86, LLVM turns a conversion from f64 to f16 into a call. TVM supplies only its f32 kin, and libgcc has had it
   only since GCC 12, so a static library brings its own. Only runtime.c includes this file. */
#ifdef __x86_64__

#ifdef __APPLE__
typedef uint16_t returned_half; /* its libraries are older than a register for f16 */
#else
typedef _Float16 returned_half;
#endif

__attribute__((visibility("hidden"))) returned_half __truncdfhf2(double x) {
  union { double value; int64_t bits; } size = {__builtin_fabs(x)}, bias, sum;
  int64_t exponent = dim_max((size.bits >> 52) - 1023, -14);
  union { uint16_t bits; returned_half value; } half = {x != x ? 0x7e00 : 0x7c00};
  if (exponent <= 15) {
    bias.bits = (exponent - 10 + 52 + 1023) << 52; /* its last place is that of the result, so the sum rounds to it */
    sum.value = size.value + bias.value;
    half.bits = ((exponent + 14) << 10) + (sum.bits - bias.bits);
  }
  half.bits |= __builtin_signbit(x) ? 0x8000 : 0;
  return half.value;
}

#endif
