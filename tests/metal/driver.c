/* Makes one call to the kernels, on a file that holds its arguments. See emulated.py. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels.h"
#include "simd.h"

#ifndef NEON
#error This build would not test the NEON code.
#endif

int main(int count, char **words) {
    int file = count == 2 ? open(words[1], O_RDWR) : -1;
    intptr_t *call =
        mmap((void *)BASE, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (call != (void *)BASE) {
        perror("mmap");
        return 1;
    }
    gp_start_threads(2);
    void **at = (void **)call;
    switch (call[0]) {
    case 0:
        return gp_linear(at[1], at[2], at[3], call[4], at[5]);
    case 1:
        return gp_encode(at[1], at[2], call[3]);
    case 2:
        return gp_decode(at[1], at[2], at[3], call[4], at[5]);
    default:
        (call[0] == 3 ? gp_pack : gp_unpack)(at[1], at[2], at[3], call[4], call[5]);
        return 0;
    }
}
