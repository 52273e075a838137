# The return types of a kernel's innermost loops: void, built for several kinds of processor.

cdef extern from *:
    """
    /* glibc's loader picks the clone that this CPU runs. -DNO_CLONES builds one, as elsewhere. */
    #if defined(__x86_64__) && defined(__GLIBC__) && defined(__has_attribute) && !defined(NO_CLONES)
    #if __GNUC__ >= 12  /* Level 3 is AVX2 with FMA. Jamming would spill its 16 registers. */
    #define UNJAMMED optimize("no-loop-unroll-and-jam")
    #define CLONES(...) __attribute__((target_clones(__VA_ARGS__), UNJAMMED))
    #define AVX2 "arch=x86-64-v3"
    #elif __has_attribute(target_clones)
    #define CLONES(...) __attribute__((target_clones(__VA_ARGS__)))
    #define AVX2 "avx2"
    #endif
    #endif
    #ifndef CLONES
    #define CLONES(...)
    #endif
    """
    ctypedef void vectorised 'CLONES("avx512f", AVX2, "default") void'
    # For loops over one short row at a time, which AVX-512 makes slower.
    ctypedef void vectorised_short 'CLONES(AVX2, "default") void'
