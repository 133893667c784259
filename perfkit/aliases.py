"""Keeps the import paths of earlier releases working after modules and names have moved."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each former module has the modules that now hold its names, and its names that have changed.
MOVED: dict[str, tuple[str, str]] = {
    "cores": ("threads", "count=core_count each=thread_map in_pieces=map_slices"),
    "doctor": ("project.doctor", ""),
    "device.cards": ("device.multi_gpu", "Cards=MultiGpu"),
    "device.compiler": ("lang.compiler lang.cache files", ""),
    "device.driver": ("driver driver.api", "Marker=Event"),
    "device.graphs": ("driver.graphs", ""),
    "device.inline": ("lang.primitives", ""),
    "device.kernel": ("lang driver.views", "blocks=ceil_div"),
    "device.launch": ("lang.launchers", "in_turn=in_sequence"),
    "device.monitor": ("driver.nvml", ""),
    "device.ptx": (
        "lang.ptx lang.types",
        """after=depend_on shuffle_xor=shfl_bfly_f32 warp_maximum=redux_max_f32 load1=ld_f32
        load4=ld_v4_f32 stream1=ld_no_allocate_f32 stream4=ld_no_allocate_v4_f32 store4=st_v4_f32
        add_to=red_add_f32 pin=prefetch_evict_last prefetch=prefetch_l2
        prefetch_run=cp_async_bulk_prefetch read16=ld_cg_v2_b64 write16=st_v2_b64
        read_byte=ld_volatile_u8 write_byte=st_volatile_u8 unpin=applypriority_evict_normal
        lower_to=red_min_u64 let_next_start=griddepcontrol_launch_dependents
        wait_for_previous=griddepcontrol_wait nanoseconds=globaltimer cycles=clock64""",
    ),
    "device.ptx_bfloat": (
        "lang.ptx",
        "pair=cvt_bf16x2 scaled_nibbles=dequantize_u4_bf16x2 mma=mma_bf16 mma_into=mma_bf16_into",
    ),
    "device.ptx_integer": (
        "lang.ptx",
        """load1=ld_b32 load4=ld_v4_b32 stream4=ld_no_allocate_v4_b32 fixed1=ld_nc_b32
        fixed2=ld_nc_v2_b32 fixed4=ld_nc_v4_b32 load16=ld_v4_b32_from_bytes load_pair=ld_v2_f32
        store4=st_v4_b32 count_off=atom_inc halves=unpack_f16x2 signed_field=bfe_s32
        shift_in=shift_in_byte warp_power=redux_max_exponent less_32=subtract_32_from_bytes
        nearest=cvt_rni_s32 dot4=dp4a shuffle_xor=shfl_bfly_b32 uniform=shfl_lane_0
        shuffle_up=shfl_up equals_below=match_any_rank mma_signed=mma_s8 mma_unsigned=mma_u8
        mma_into=mma_s8_into""",
    ),
    "device.ptx_random": ("lang.ptx", "direction=cos_sin line_up=ballot_rank"),
    "device.ptx_shared": (
        "lang.ptx",
        """address_of=cvta_shared load4=ld_shared_v4_b32 load_float=ld_shared_f32
        store_if=st_shared_f32_if store_float=st_shared_f32 store4=st_shared_v4_b32
        store_pair=st_shared_v2_f32 sync_warp=bar_warp_sync load_matrices=ldmatrix_x4
        copy16=cp_async_16 commit_copies=cp_async_commit_group copies_done=cp_async_wait_group
        make_barrier=mbarrier_init arrive=mbarrier_arrive arrive_expecting=mbarrier_arrive_expect_tx
        wait=mbarrier_wait wait_for_sent=mbarrier_wait_cluster publish=fence_proxy_async
        join_cluster=barrier_cluster_arrive cluster_joined=barrier_cluster_wait
        send_float=st_async_f32 is_elected=elect_sync load_box=tma_load_2d
        prefetch_map=prefetch_tensormap store_box=tma_store_2d boxes_read=tma_store_wait_read""",
    ),
    "device.ptx_system": (
        "lang.ptx",
        """release=st_release_sys acquire=ld_acquire_sys load=ld_relaxed_sys_f32
        send=st_relaxed_sys_pair receive=ld_relaxed_sys_pair""",
    ),
    "device.ptx_wgmma": (
        "lang.ptx",
        """operand=wgmma_descriptor multiply_add=wgmma_mma_async begin=wgmma_fence
        end=wgmma_commit_and_wait_previous finish=wgmma_wait_all THREADS=WARPGROUP ROWS=WGMMA_M
        DEPTH=WGMMA_K_BYTES""",
    ),
    "device.service": (
        "device.utility_kernels",
        "run_jobs=copy_or_compare hold=block_stream scramble=fill_varied",
    ),
    "device.simulator": ("lang.simulator", "PATIENCE_S=TIMEOUT_S"),
    "device.views": (
        "driver.views driver.tensor_maps driver dtypes",
        "blank=placeholder Boxes=TensorMap",
    ),
    "harness.binding": ("harness.check.binding", ""),
    "harness.calls": ("spec.calls errors", ""),
    "harness.case": ("harness.check.case", ""),
    "harness.conditioning": ("harness.check.conditioning", ""),
    "harness.gate": (
        "harness.check.gate harness.check.binding",
        "Entrant=CheckedVariant Once=SingleLaunch",
    ),
    "harness.judge": ("harness.check.judge", ""),
    "harness.layout": ("harness.check.layout", ""),
    "harness.options": ("spec.options", ""),
    "harness.problem": ("spec.problem spec.shapes", ""),
    "harness.replay": ("project.replay", ""),
    "harness.sampler": ("harness.timing.sampler", ""),
    "harness.staging": ("harness.check.staging", "Staged=DeviceInputs"),
    "harness.study": ("project.study", "Orders=RunConfiguration"),
    "harness.tolerance": ("spec.tolerance", ""),
    "harness.variant": ("spec.variant", ""),
    "kernels.all_reduce.joins": ("kernels.all_reduce.methods", ""),
    "kernels.faults": ("selftest.faults", ""),
    "kernels.parts.chunks": ("lang.vectors", "chunk_access=vector_access"),
    "kernels.parts.ladder": (
        "kernels.parts.variants",
        "rung=planned_variant ladder=planned_variants",
    ),
    "kernels.parts.pooling": (
        "lang.reductions",
        """within_thread=thread_reduce within_warp=warp_reduce across_row=block_reduce
        leave=store_warp_result""",
    ),
    "kernels.parts.strips": ("kernels.parts.split_k", ""),
    "kernels.sums": ("selftest.sums", ""),
    "kernels.yardsticks": ("selftest.calibration", ""),
    "peers.compiled": ("frontends.torch_compile", ""),
    "project.files": ("files", ""),
    "report.changes": ("report.diff", "Changes=Diff"),
    "runs.changes": ("runs.diff", ""),
    "runs.reading": ("report.run runs.reader", ""),
    "runs.recordings": ("project.recordings files", ""),
    "runs.run": ("report.run", ""),
}


class _FormerModules(MetaPathFinder, Loader):
    """Imports each path in `MOVED` as a module with the present objects under their old names."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        return ModuleSpec(name, self) if package == "perfkit" and rest in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        homes, renames = MOVED[module.__name__.removeprefix("perfkit.")]
        present = [importlib.import_module(f"perfkit.{home}") for home in homes.split()]
        if len(present) == 1 and not renames:
            sys.modules[module.__name__] = present[0]
            return
        names = vars(module)
        for home in reversed(present):
            names |= {name: value for name, value in vars(home).items() if name[0] != "_"}
        names |= {old: names[new] for old, new in (pair.split("=") for pair in renames.split())}
        # A fingerprint treats this module as it does the one that now holds the code.
        module.__file__ = present[0].__file__


def install() -> None:
    sys.meta_path.append(_FormerModules())
