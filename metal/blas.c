/* Gives MLX a fast sgemm.
 *
 * MLX's Linux wheel calls cblas_sgemm, and bundles the reference version, which is some sixty times
 * slower than OpenBLAS. Loaded globally before MLX, this library replaces that symbol. It forwards the call,
 * because the OpenBLAS on PyPI puts a prefix on its own symbols. */

#define EXPORT __attribute__((visibility("default")))

typedef void Sgemm(int order, int transpose_a, int transpose_b, int m, int n, int k, float alpha,
                   const float *a, int lda, const float *b, int ldb, float beta, float *c, int ldc);

static Sgemm *target;

EXPORT void gp_forward_sgemm_to(Sgemm *sgemm) {
    target = sgemm;
}

EXPORT void cblas_sgemm(int order, int transpose_a, int transpose_b, int m, int n, int k, float alpha,
                        const float *a, int lda, const float *b, int ldb, float beta, float *c, int ldc) {
    target(order, transpose_a, transpose_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}
