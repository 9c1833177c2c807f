#pragma once

#include <ferry/view.hpp>

#include <concepts>
#include <cstddef>
#include <ranges>
#include <type_traits>
#include <utility>

namespace ferry {
namespace detail {

template <class T>
inline constexpr bool is_view = false;
template <class T, int Rank, class Space>
inline constexpr bool is_view<view<T, Rank, Space>> = true;

template <class V>
concept some_view = is_view<std::remove_cvref_t<V>>;

namespace view_lookup {

// Hides ferry::as_view, so that the calls below find only the user's overloads.
void as_view() = delete;

template <class C>
concept customised = requires(C& container) {
  { as_view(container) } -> some_view;
};

template <class C>
concept has_member = requires(C& container) {
  { container.view() } -> some_view;
};

template <class C>
concept plain_range = std::ranges::contiguous_range<C&> && std::ranges::sized_range<C&> &&
                      std::is_trivially_copyable_v<std::ranges::range_value_t<C&>>;

/// A vector whose `data()` wraps the pointer, as Thrust's do.
template <class C>
concept wrapped_range = requires(C& container) {
  { container.size() } -> std::integral;
  requires std::is_pointer_v<decltype(container.data().get())>;
};

/// A vector whose iterators do not say that they are contiguous, as those of Thrust's host vector.
/// `data()` and `size()` alone would also match strided matrix types.
template <class C>
concept vector_like = requires(C& container) {
  container.get_allocator();
  container.capacity();
  { container.size() } -> std::integral;
  requires std::is_pointer_v<decltype(container.data())>;
  requires std::is_trivially_copyable_v<typename C::value_type>;
};

template <class T, std::size_t... Axis>
auto view_of_c_array(T& values, std::index_sequence<Axis...> /*axes*/) {
  using element = std::remove_all_extents_t<T>;
  return view<element, sizeof...(Axis)>(reinterpret_cast<element*>(&values),
                                        {std::extent_v<T, Axis>...});
}

struct function {
  template <class Container, class C = std::remove_reference_t<Container>>
    requires(customised<C> || some_view<C> || has_member<C> || strided_mdspan<C> ||
             wrapped_range<C> || plain_range<C> || vector_like<C>)
  auto operator()(Container&& container) const {
    if constexpr (customised<C>) {
      return as_view(container);
    } else if constexpr (some_view<C>) {
      return container;
    } else if constexpr (has_member<C>) {
      return container.view();
    } else if constexpr (strided_mdspan<C>) {
      return view<typename C::element_type, static_cast<int>(C::rank())>(container);
    } else if constexpr (std::is_array_v<C>) {
      return view_of_c_array(container, std::make_index_sequence<std::rank_v<C>>());
    } else if constexpr (wrapped_range<C>) {
      auto* data = container.data().get();
      return view<std::remove_pointer_t<decltype(data)>, 1>(data, {container.size()});
    } else {
      auto* data = std::ranges::data(container);
      return view<std::remove_pointer_t<decltype(data)>, 1>(data, {std::ranges::size(container)});
    }
  }
};

}  // namespace view_lookup
}  // namespace detail

inline namespace customisation {

/// `as_view(container)` gives the `view` of a ferry array, contiguous range, C array, Thrust vector
/// or mdspan. The container must outlive the view.
///
/// ferry's functions call this on the arrays that they are given. To make them accept a container
/// of your own, declare `as_view(Container&)` and `as_view(const Container&)` in the container's
/// namespace, each returning a `ferry::view`.
inline constexpr detail::view_lookup::function as_view{};

}  // namespace customisation

namespace detail {

template <class C>
concept viewable = requires(C& container) { ferry::as_view(container); };

template <viewable C>
using view_of = decltype(ferry::as_view(std::declval<C&>()));

}  // namespace detail
}  // namespace ferry
