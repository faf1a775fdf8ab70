#pragma once

// On x86 this leaves Highway the baseline, AVX2 and AVX-512. The variants between and beyond them add nothing to these
// loops. It must come before Highway's headers.
#ifndef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4 | (HWY_AVX3 - 1))
#endif
