// Compiles only if the module's own declarations of the driver agree with the toolkit's cuda.h.
#include <uct/cuda/driver.h> // first, since cuda.h makes macros of the functions' names

#ifdef REAL_HEADER // the linters have no toolkit
#include <cuda.h>

#include <string_view>
#include <type_traits>

#define SAME_NUMBER(name, value) static_assert(name == (value), #name);
UCT_CUDA_CONSTANTS(SAME_NUMBER)

#define SAME_FIELD(ours, theirs)                                                                   \
    static_assert(offsetof(uct_cuda_access_t, ours) == offsetof(CUmemAccessDesc, theirs) &&        \
                  sizeof(uct_cuda_access_t{}.ours) == sizeof(CUmemAccessDesc{}.theirs));
SAME_FIELD(location_type, location.type)
SAME_FIELD(device, location.id)
SAME_FIELD(flags, flags)

// Types are alike if they have one size, and so have the things that they point to.
template <class Ours, class Theirs> constexpr bool alike()
{
    using A = std::remove_cv_t<std::remove_pointer_t<Ours>>;
    using B = std::remove_cv_t<std::remove_pointer_t<Theirs>>;

    if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs> &&
                  (std::is_scalar_v<A> || std::is_same_v<A, uct_cuda_access_t>)) {
        return sizeof(A) == sizeof(B);
    }
    return sizeof(Ours) == sizeof(Theirs) && alignof(Ours) == alignof(Theirs);
}

template <class... Ours, class... Theirs>
constexpr bool alike(uct_cuda_result_t (*)(Ours...), CUresult (*)(Theirs...))
{
    return alike<uct_cuda_result_t, CUresult>() && (alike<Ours, Theirs>() && ...);
}

#define EXPANDED(name) #name
#define SAME_FUNCTION(name, suffix, ...)                                                           \
    static_assert(std::string_view(EXPANDED(name)) == #name #suffix, "the version of " #name);     \
    static_assert(alike((uct_cuda_result_t(*)(__VA_ARGS__)) nullptr, decltype(&name){}), #name);
UCT_CUDA_FUNCTIONS(SAME_FUNCTION)
#endif
