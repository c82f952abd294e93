/* Whether the CPU that runs the library has a feature. Only runtime.c includes this file. */

/* A virtual machine traps each CPUID, so its answers are kept. */
enum { MOST_KNOWN = 8 };
typedef struct { int count; struct { unsigned leaf, subleaf, r[4]; } kept[MOST_KNOWN]; } known_answers;

#ifdef __x86_64__
#include <cpuid.h>

/* The four registers, or zeros if there is no such leaf. */
static const unsigned *cpuid(known_answers *known, unsigned leaf, unsigned subleaf) {
  for (int i = 0; i < known->count; i++)
    if (known->kept[i].leaf == leaf && known->kept[i].subleaf == subleaf) return known->kept[i].r;
  unsigned first_of_range = leaf & 0x80000000, r[4] = {0};
  if (leaf == first_of_range || leaf <= cpuid(known, first_of_range, 0)[0]) __cpuid_count(leaf, subleaf, r[0], r[1], r[2], r[3]);
  known->count -= known->count == MOST_KNOWN;
  known->kept[known->count].leaf = leaf;
  known->kept[known->count].subleaf = subleaf;
  return memcpy(known->kept[known->count++].r, r, sizeof r);
}

static int has_feature(known_answers *known, const opsetc_feature *feature) {
  if (!(cpuid(known, feature->leaf, feature->subleaf)[feature->reg] >> feature->bit & 1)) return 0;
  if (strncmp(feature->name, "avx", 3)) return 1;
  /* The operating system must also save the wide registers. */
  unsigned needed = strncmp(feature->name, "avx512", 6) || saves_avx512() ? 0x06 : 0xe6, saved, high;
  if (!(cpuid(known, 1, 0)[2] & bit_OSXSAVE)) return 0;
  __asm__("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  return (saved & needed) == needed;
}
#else
static int has_feature(known_answers *known, const opsetc_feature *feature) { return has_arm_feature(feature); }
#endif
