// The inexact functions in C++ kernels.
//
// Inductor may compute one value in several loops, some on vectors and some on scalars. The
// gradient of a maximum, for one, then asks whether two of those are equal. So a function here
// gives the same bits for a number wherever it stands: alone, or in any lane beside any others.

namespace magpy {

#if INDUCTOR_USE_VECTOR_TYPES()

using at::vec::Vectorized;
using at::vec::VectorizedN;

#define MAGPY_AS_TORCH(name) \
    template <typename T> \
    inline Vectorized<T> name(const Vectorized<T>& x) { return x.name(); }

MAGPY_AS_TORCH(exp)
MAGPY_AS_TORCH(exp2)
MAGPY_AS_TORCH(expm1)
MAGPY_AS_TORCH(log)
MAGPY_AS_TORCH(log1p)
MAGPY_AS_TORCH(log2)
MAGPY_AS_TORCH(tanh)

template <typename T>
inline Vectorized<T> sigmoid(const Vectorized<T>& x) {
    return Vectorized<T>(1) / (Vectorized<T>(1) + x.neg().exp());
}

template <typename T>
inline Vectorized<T> pow(const Vectorized<T>& x, const Vectorized<T>& y) { return x.pow(y); }

inline Vectorized<double> erf(const Vectorized<double>& x) { return x.erf(); }

template <size_t N>
inline Vectorized<float> polynomial(const Vectorized<float>& x, const float (&coefficients)[N]) {
    Vectorized<float> total(coefficients[0]);
    for (size_t at = 1; at < N; at++) {
        total = at::vec::fmadd(total, x, Vectorized<float>(coefficients[at]));
    }
    return total;
}

// Torch's formula is right to 1e-7, which near zero is no digit at all. This is a minimax fit of
// erf(x) / x in x * x, with a relative error under 4e-7. Past its range, erf rounds to one.
inline Vectorized<float> erf(const Vectorized<float>& x) {
    using V = Vectorized<float>;
    constexpr float RANGE = 3.92f;
    constexpr float ABOVE[] = {
        2.05008587e-6f, 2.8488267e-4f, 3.76561796e-3f, 5.27487248e-2f, 0.190406501f, 1.12837911f};
    constexpr float BELOW[] = {
        3.80916972e-5f, 1.16253563e-3f, 1.49692185e-2f, 0.114109121f, 0.502076089f, 1.f};
    const V size = x.abs(), square = x * x, one(1.f);
    const V fit = size * polynomial(square, ABOVE) / polynomial(square, BELOW);
    return V::blendv(fit, one, (size >= V(RANGE)) | (fit > one)) | (x & V(-0.f));
}

// Once any lane is this large, Sleef reduces all angles in float32 in another way.
constexpr float LARGE_ANGLE = 125;

template <typename Function>
inline Vectorized<float> periodic(const Vectorized<float>& x, Function function) {
    using V = Vectorized<float>;
    const V is_small = x.abs() < V(LARGE_ANGLE);
    if (C10_LIKELY((is_small & V(1)).zero_mask() == 0)) {
        return function(x);
    }
    const VectorizedN<double, 2> wide = function(at::vec::convert<double, 2, float, 1>(x));
    return V::blendv(at::vec::convert<float, 1, double, 2>(wide), function(x & is_small), is_small);
}

#define MAGPY_PERIODIC(name) \
    inline Vectorized<double> name(const Vectorized<double>& x) { return x.name(); } \
    inline Vectorized<float> name(const Vectorized<float>& x) { \
        return periodic(x, [](const auto& angles) { return angles.name(); }); \
    }

MAGPY_PERIODIC(sin)
MAGPY_PERIODIC(cos)

template <typename T>
inline T first_lane(const Vectorized<T>& vector) {
    T lanes[Vectorized<T>::size()];
    vector.store(lanes);
    return lanes[0];
}

// The same function, on one number and on several registers.
#define MAGPY_FUNCTION(name) \
    template <typename... Rest> \
    inline float name(float x, Rest... rest) { \
        return first_lane(name(Vectorized<float>(x), Vectorized<float>(rest)...)); \
    } \
    template <typename... Rest> \
    inline double name(double x, Rest... rest) { \
        return first_lane(name(Vectorized<double>(x), Vectorized<double>(rest)...)); \
    } \
    template <typename T, int N, typename... Rest> \
    inline VectorizedN<T, N> name(const VectorizedN<T, N>& x, const Rest&... rest) { \
        VectorizedN<T, N> result; \
        for (int at = 0; at < N; at++) { \
            result[at] = name(x[at], VectorizedN<T, N>(rest)[at]...); \
        } \
        return result; \
    }

MAGPY_FUNCTION(cos)
MAGPY_FUNCTION(erf)
MAGPY_FUNCTION(exp)
MAGPY_FUNCTION(exp2)
MAGPY_FUNCTION(expm1)
MAGPY_FUNCTION(log)
MAGPY_FUNCTION(log1p)
MAGPY_FUNCTION(log2)
MAGPY_FUNCTION(pow)
MAGPY_FUNCTION(sigmoid)
MAGPY_FUNCTION(sin)
MAGPY_FUNCTION(tanh)

#else  // All loops are on scalars.

using std::cos, std::erf, std::exp, std::exp2, std::expm1, std::log, std::log1p, std::log2;
using std::pow, std::sin, std::tanh;

template <typename T>
inline T sigmoid(T x) { return 1 / (1 + std::exp(-x)); }

#endif

}
