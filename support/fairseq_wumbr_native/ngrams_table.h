// A hash table from 64-bit keys to numbers. std::unordered_map allocates for every key, which
// would take longer than all the rest of the kernel.
#pragma once

#include <cstdint>
#include <vector>

namespace ngrams {

class Table {
  public:
    // The number stored under `key`. If there is none, stores and returns `fresh`.
    uint32_t find_or_add(uint64_t key, uint32_t fresh) {
        Slot& slot = find(key);
        if (slot.number != EMPTY) return slot.number;
        slot = {key, fresh};
        if (++used_ * 3 > slots_.size()) grow();
        return fresh;
    }

    // Removes all keys, but keeps the memory.
    void clear() {
        slots_.assign(slots_.size(), Slot{});
        used_ = 0;
    }

  private:
    static constexpr uint32_t EMPTY = UINT32_MAX;

    struct Slot {
        uint64_t key = 0;
        uint32_t number = EMPTY;
    };

    Slot& find(uint64_t key) {
        size_t at = (key * 0x9e3779b97f4a7c15ULL) >> (64 - bits_);
        while (slots_[at].number != EMPTY && slots_[at].key != key) at = (at + 1) & mask();
        return slots_[at];
    }

    size_t mask() const { return (size_t(1) << bits_) - 1; }

    void grow() {
        std::vector<Slot> old(size_t(1) << ++bits_);
        old.swap(slots_);
        for (const Slot& slot : old)
            if (slot.number != EMPTY) find(slot.key) = slot;
    }

    int bits_ = 11;
    size_t used_ = 0;
    std::vector<Slot> slots_ = std::vector<Slot>(size_t(1) << bits_);
};

}  // namespace ngrams
