/* Times the loading of libucp and all that it needs, constructors included. */
#include "support.h"

#include <dlfcn.h>
#include <stdio.h>

int main(void)
{
    double start = now_ns();
    void *library = dlopen("libucp.so.0", RTLD_LAZY);
    double elapsed = now_ns() - start;

    if (library == NULL) {
        errx(1, "%s", dlerror());
    }
    prove_libraries();
    printf("result time=%.0f\n", elapsed);
    return 0;
}
