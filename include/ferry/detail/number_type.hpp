#pragma once

#include <ferry/as_view.hpp>

#include <concepts>

namespace ferry::detail {

/// Signed and unsigned integers add alike, wrapping around.
enum class number_type : unsigned char { int32, int64, float32, float64 };

template <class T>
concept real_number = std::same_as<T, float> || std::same_as<T, double>;

template <class T>
concept number = real_number<T> || (std::integral<T> && (sizeof(T) == 4 || sizeof(T) == 8));

template <number T>
inline constexpr number_type number_type_of =
    real_number<T> ? (sizeof(T) == 4 ? number_type::float32 : number_type::float64)
                   : (sizeof(T) == 4 ? number_type::int32 : number_type::int64);

template <viewable C>
using value_of = typename view_of<C>::value_type;

/// Two inputs and a writable output of one element type.
template <class A, class B, class C>
concept like_operands = viewable<const A> && viewable<const B> && viewable<C> &&
                        std::same_as<value_of<const A>, typename view_of<C>::element_type> &&
                        std::same_as<value_of<const B>, typename view_of<C>::element_type>;

}  // namespace ferry::detail
