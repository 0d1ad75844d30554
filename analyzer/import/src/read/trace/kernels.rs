//! Tells the GPU kernels that communicate from those that compute, by their names.

use laggard_telemetry::sample::Op;

/// Parts of the names of kernels that wait for other ranks, though they are not NCCL's.
const OTHERS: [(&str, &str, Op); 8] = [
    ("deep_ep", "DeepEP", Op::AllToAll),
    ("nvshmem", "NVSHMEM", Op::AllToAll),
    ("userbuffers", "Transformer Engine", Op::Other),
    ("cross_device_reduce", "vLLM", Op::AllReduce),
    ("shot_all_reduce", "PyTorch's symmetric memory", Op::AllReduce),
    ("multimem_all_reduce", "PyTorch's symmetric memory", Op::AllReduce),
    ("multimem_all_gather", "PyTorch's symmetric memory", Op::AllGather),
    ("mscclpp", "MSCCL++", Op::Other),
];

/// Parts of the names of kernels that only compute: PyTorch's, and those of the usual libraries.
const COMPUTING: [&str; 12] = [
    "at::native",
    "gemm",
    "Gemm",
    "cutlass",
    "cublas",
    "cudnn",
    "nvjet",
    "xmma",
    "triton",
    "flash",
    "fmha",
    "Cijk",
];

pub fn is_known_to_compute(name: &str) -> bool {
    COMPUTING.iter().any(|part| name.contains(part))
}

pub struct Communication {
    /// As far as the name tells. `SendRecv` reads as a send, and serves receives and all-to-all too.
    pub op: Op,
    /// `None` for NCCL and RCCL.
    pub library: Option<&'static str>,
}

/// Names run from `ncclKernel_AllReduce_RING_LL_Sum_float(…)` and `ncclDevKernel_Generic(…)` to
/// AMD's `void rcclGenericKernel<1, false>(…)`.
pub fn communication(name: &str) -> Option<Communication> {
    // Any kernel's arguments may mention these libraries' types.
    let name = name.replace("(anonymous namespace)", "");
    let function = name.split(['(', '<']).next()?;
    let is_nccl = ["nccl", "rccl", "msccl"].iter().any(|library| function.contains(library));
    if let Some((_, rest)) = function.split_once("Kernel").filter(|_| is_nccl) {
        return Some(Communication { op: Op::parse(rest), library: None });
    }
    // DeepEP's library also has kernels that only count tokens.
    let (_, library, op) = OTHERS.iter().find(|(part, ..)| function.contains(part))?;
    let communication = Communication { op: *op, library: Some(library) };
    (!function.contains("get_dispatch_layout")).then_some(communication)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_are_known_in_each_librarys_spelling() {
        for (name, expected) in [
            ("ncclKernel_AllReduce_RING_LL_Sum_float(ncclDevComm*)", Some((Op::AllReduce, None))),
            ("ncclSymkDevKernel_AllGather_ST(args)", Some((Op::AllGather, None))),
            ("ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)", Some((Op::Send, None))),
            ("void rcclGenericKernel<1, false>(args)", Some((Op::Other, None))),
            ("void deep_ep::internode::dispatch<8>(int4*)", Some((Op::AllToAll, Some("DeepEP")))),
            ("void deep_ep::layout::get_dispatch_layout<256>(long const*)", None),
            ("void copyKernel<float>(ncclDevComm*)", None),
        ] {
            assert_eq!(communication(name).map(|it| (it.op, it.library)), expected, "{name}");
        }
    }
}
