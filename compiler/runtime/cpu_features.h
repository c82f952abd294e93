/* Whether the CPU that runs the library has a feature. Only runtime.c includes this file. */
#ifdef __aarch64__
#include <sys/auxv.h>

static int has_feature(const opsetc_feature *feature) { return getauxval(feature->leaf) >> feature->bit & 1; }
#else
#include <cpuid.h>

/* The four registers, or zeros if there is no such leaf. A virtual machine traps each CPUID, so answers are kept. */
static const unsigned *cpuid(unsigned leaf, unsigned subleaf) {
  enum { MOST_KEPT = 8 };
  static _Thread_local struct { unsigned leaf, subleaf, r[4]; } kept[MOST_KEPT];
  static _Thread_local int count;
  for (int i = 0; i < count; i++)
    if (kept[i].leaf == leaf && kept[i].subleaf == subleaf) return kept[i].r;
  unsigned first_of_range = leaf & 0x80000000, r[4] = {0};
  if (leaf == first_of_range || leaf <= cpuid(first_of_range, 0)[0]) __cpuid_count(leaf, subleaf, r[0], r[1], r[2], r[3]);
  count -= count == MOST_KEPT;
  kept[count].leaf = leaf;
  kept[count].subleaf = subleaf;
  return memcpy(kept[count++].r, r, sizeof r);
}

static int has_feature(const opsetc_feature *feature) {
  if (!(cpuid(feature->leaf, feature->subleaf)[feature->reg] >> feature->bit & 1)) return 0;
  if (strncmp(feature->name, "avx", 3)) return 1;
  /* The operating system must also save the wide registers. */
  unsigned needed = strncmp(feature->name, "avx512", 6) ? 0x06 : 0xe6, saved, high;
  if (!(cpuid(1, 0)[2] & bit_OSXSAVE)) return 0;
  __asm__("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  return (saved & needed) == needed;
}
#endif
