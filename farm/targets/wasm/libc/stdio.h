/* A module that imports nothing has nowhere to print. */
#pragma once

#define printf(...) ((void)0)
#define fprintf(...) ((void)0)
