// What a LoRA needs besides the two GEMMs that shrink and expand its rows.
#pragma once
#include "rowwise.cuh"

// The grid's x is the group, or without groups the row.
KERNEL(add_lora, AddLora, 256) {
    const Group group = p.groups ? p.groups[blockIdx.x] : Group{0, blockIdx.x, 1};
    const float* scales = p.scales[group.matrix];
    const unsigned column = place_in_row();
    if (!scales || column >= p.width) return;
    for (unsigned place = group.first; place < group.first + group.count; place++) {
        const unsigned row = p.order ? p.order[place] : place;
        store(p.sums, row, column, (load(p.sums, row, column) + load(p.addends, row, column)) * scales[column]);
    }
}
