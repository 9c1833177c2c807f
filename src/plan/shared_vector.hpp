#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>

namespace ferry::detail {

/// A vector that can only grow, and whose copies share its elements. A copy sees those that it was
/// made with, so another thread may read it while the original grows.
template <class T>
class shared_vector {
 public:
  shared_vector() = default;
  /// The copy has no spare room, so it moves to memory of its own before it grows.
  shared_vector(const shared_vector& other) noexcept
      : elements_(other.elements_), size_(other.size_), capacity_(other.size_) {}
  shared_vector& operator=(const shared_vector& other) noexcept {
    if (this != &other) {
      elements_ = other.elements_;
      size_ = capacity_ = other.size_;
    }
    return *this;
  }
  ~shared_vector() = default;

  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] const T& operator[](std::size_t index) const noexcept {
    return elements_.get()[index];
  }

  [[nodiscard]] std::span<const T> all() const noexcept { return {elements_.get(), size_}; }

  /// Makes room for `count` more elements.
  void reserve_more(std::size_t count) {
    if (size_ + count > capacity_) {
      grow_to(std::max(size_ + count, 2 * size_));
    }
  }

  void push_back(const T& element) {
    reserve_more(1);
    elements_.get()[size_++] = element;
  }

 private:
  /// Inlined, this would make every `push_back` save its registers.
  [[gnu::noinline]] void grow_to(std::size_t capacity) {
    std::shared_ptr<T[]> larger = std::make_unique_for_overwrite<T[]>(capacity);
    std::copy_n(elements_.get(), size_, larger.get());
    elements_ = std::move(larger);
    capacity_ = capacity;
  }

  std::shared_ptr<T[]> elements_;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;
};

}  // namespace ferry::detail
