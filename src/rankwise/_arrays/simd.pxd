# The return type of a kernel's innermost loops: void, built for each vector width.

cdef extern from *:
    """
    /* Compile a loop once for each vector width; the loader picks the one this CPU runs. */
    #if defined(__x86_64__) && defined(__GLIBC__) && defined(__has_attribute)
    #if __has_attribute(target_clones)
    #define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
    #endif
    #endif
    #ifndef WIDEST_VECTORS
    #define WIDEST_VECTORS
    #endif
    """
    ctypedef void vectorised "WIDEST_VECTORS void"
