/* Built with one target's flags, so that the model can tell before it runs the kernels whether this CPU can. */
#include "../names.h"
#include "extensions.h"

#define SPELT(macro) #macro
#define IS_SET(name, macro) (sizeof SPELT(macro) == 2) /* to 1 */,
#define LIST(word) NAMED(word)

const unsigned char LIST(NEEDS)[] = { EXTENSIONS(IS_SET) 0 };
