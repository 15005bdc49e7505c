/* Built with the kernels' flags, so that the model can tell before it runs them whether this CPU can. */
#include "../names.h"

#define SPELT(macro) #macro
#define IS_SET(macro) (sizeof SPELT(macro) == 2) /* to 1 */

const unsigned char NAMED(needs)[] = {
    IS_SET(__AVX__), IS_SET(__AVX2__), IS_SET(__FMA__), IS_SET(__AVX512F__), IS_SET(__AVX512VL__),
    IS_SET(__AVX512VNNI__), IS_SET(__AVX512VBMI__),
};
