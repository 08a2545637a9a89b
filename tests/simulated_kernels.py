"""What each of torch's operations would cost on a GPU: kernel launches, and waits of the host.

These are estimates of torch's CUDA code, not measurements. Copies and memsets count as launches,
and where the count depends on the size, it is that of a large input.
"""

import torch

FREE = """empty empty_like empty_strided new_empty new_empty_strided _unsafe_view lift_fresh resize_
    set_ is_same_size _has_compatible_shallow_copy_type"""
ONE_KERNEL = """_to_copy copy_ clone cat stack arange fill_ zero_ zeros ones full zeros_like
    ones_like full_like new_zeros new_ones new_full masked_fill_ index index_put_ index_select
    index_copy_ embedding gather scatter_ searchsorted mm bmm addmm baddbmm_ sum mean amax max min
    any all _softmax _log_softmax native_layer_norm _local_scalar_dense floor_divide normal_
    _scaled_dot_product_flash_attention_for_cpu"""
# A copy, a fill or a set-up, and then the operation itself.
TWO_KERNELS = "baddbmm constant_pad_nd scatter index_put masked_fill repeat cumsum cumsum_"
# Besides these, views are free, and pointwise operations take one kernel.
LAUNCHES = {
    **dict.fromkeys(FREE.split(), 0),
    **dict.fromkeys(ONE_KERNEL.split(), 1),
    **dict.fromkeys(TWO_KERNELS.split(), 2),
    "equal": 3,
    "nonzero": 6,
    "masked_select": 7,
    "logsumexp": 9,
    "multinomial": 12,
    "sort": 20,  # a radix sort
    # Two to set up, three for each byte of a float, five for two scans, and a gather and a sort.
    "topk": 22,
}
# They return a number, or a shape, that depends on the values.
WAITING = {
    "_local_scalar_dense",
    "equal",
    "nonzero",
    "masked_select",
    "unique_consecutive",
    "_unique2",
}
# They first copy an input that is not contiguous.
CONTIGUOUS = {"native_layer_norm", "_softmax", "_log_softmax", "topk", "cumsum", "searchsorted"}
UNFUSED_ATTENTION = 12


def price(op, args, kwargs):
    """Launches, which are None if the operation is not known here, and waits."""
    name = op.overloadpacket.__name__
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return 0, 0
    launches, waits = LAUNCHES.get(name), int(name in WAITING)
    if launches is None:
        return (1 if torch.Tag.pointwise in op.tags else None), waits
    if name.removesuffix("_") in CONTIGUOUS:
        launches += sum(not each.is_contiguous() for each in args if torch.is_tensor(each))
    if name in ("sum", "cumsum") and ("dtype" in kwargs or not args[0].is_floating_point()):
        launches += 1  # to convert
    if name in ("index", "index_put", "index_put_"):
        masks = sum(each is not None and each.dtype == torch.bool for each in args[1])
        launches, waits = launches + masks * LAUNCHES["nonzero"], masks
    if name in ("mm", "bmm", "baddbmm", "baddbmm_"):
        matrices = [each for each in (*args, kwargs.get("out")) if torch.is_tensor(each)]
        launches += sum(1 not in each.stride()[-2:] for each in matrices)
    if name == "_scaled_dot_product_flash_attention_for_cpu":
        launches += _attention_extras(args[0], kwargs.get("attn_mask"))
    return launches, waits


def _attention_extras(query, mask):
    if query.shape[-1] % 8:
        return UNFUSED_ATTENTION
    if mask is not None and any(stride % 8 for stride in mask.stride()[:-1]):
        return LAUNCHES["constant_pad_nd"]
    return 0
