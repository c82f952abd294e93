/* Whether the CPU that runs the library has a feature. Only runtime.c includes this file. */
#ifdef __aarch64__
#include <sys/auxv.h>

static int has_feature(const opsetc_feature *feature) { return getauxval(feature->leaf) >> feature->bit & 1; }
#else
#include <cpuid.h>

static int has_feature(const opsetc_feature *feature) {
  unsigned r[4], saved, high;
  if (!__get_cpuid_count(feature->leaf, feature->subleaf, r, r + 1, r + 2, r + 3)) return 0;
  if (!(r[feature->reg] >> feature->bit & 1)) return 0;
  if (strncmp(feature->name, "avx", 3)) return 1;
  /* The operating system must also save the wide registers. */
  unsigned needed = strncmp(feature->name, "avx512", 6) ? 0x06 : 0xe6;
  if (!__get_cpuid(1, r, r + 1, r + 2, r + 3) || !(r[2] & bit_OSXSAVE)) return 0;
  __asm__("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  return (saved & needed) == needed;
}
#endif
