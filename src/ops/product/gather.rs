//! Launches `csrc/gemm/gather.cu`, which takes any product on any card.

use std::ffi::c_void;
use std::ptr;

use tch::Kind;

use super::index::RawIndex;
use super::parts::RawOutput;
use super::{Image, Index, Machine, Operand, Parts, Product, Shifts};
use crate::Result;
use crate::cuda::launch::{PROCESSORS, ceil_div, kernel, round_up, small};

const TILE: i64 = 128;

#[repr(i32)]
enum Side {
    None,
    Rows,
    Depth,
}

#[repr(C)]
struct RawShifts {
    distances: *const i64,
    strides: [i64; 2],
    border: [i32; 2],
    channels: Side,
}

#[repr(C)]
struct RawOperand {
    data: *mut c_void,
    indices: [RawIndex; 2],
    shifts: RawShifts,
    batch: [i64; 2],
    origin: [i32; 2],
    sides: [i32; 2],
    along_depth: i32,
    is_packed: i32,
    is_plain: i32,
}

#[repr(C)]
struct GatherParams {
    operands: [RawOperand; 2],
    out: RawOutput,
    parts: i64,
    part_depth: i64,
    allows_tf32: i32,
    has_tiles: i32,
}
kernel!(product_gather, GatherParams);

impl RawOperand {
    fn new(operand: &Operand, shifts: Option<Shifts>, machine: &Machine) -> Self {
        let image = operand.image.unwrap_or(Image { sides: [1; 2], strides: [0; 2], origin: [0; 2] });
        let (bytes, pack) = (machine.element_bytes(), machine.pack());
        let data = machine
            .advance(operand.data, image.origin[0] * image.strides[0] + image.origin[1] * image.strides[1]);
        let [rows, depth] = [operand.rows, operand.depth].map(|index| index.through(image.strides).merged());
        let along_depth = depth.spacing() <= rows.spacing();
        let [Index([run, along @ ..]), Index(across)] =
            if along_depth { [depth, rows] } else { [rows, depth] };
        let others = along.iter().chain(&across).map(|digit| digit.stride).chain(operand.batch);
        let is_packed = shifts.is_none()
            && (run.stride, run.pixel) == (1, [0; 2])
            && data.addr().is_multiple_of(16)
            && others.chain([run.size]).all(|elements| elements % pack == 0);
        let channels = match shifts {
            None => Side::None,
            Some(_) if operand.has_positions_in_depth() => Side::Rows,
            Some(_) => Side::Depth,
        };
        let Shifts { distances, border } =
            shifts.unwrap_or(Shifts { distances: ptr::null(), border: [0; 2] });
        Self {
            data,
            indices: [rows.raw(bytes), depth.raw(bytes)],
            shifts: RawShifts {
                distances,
                strides: image.strides.map(|stride| stride * bytes),
                border: small(border),
                channels,
            },
            batch: operand.batch.map(|stride| stride * bytes),
            origin: small(image.origin),
            sides: small(image.sides),
            along_depth: along_depth.into(),
            is_packed: is_packed.into(),
            is_plain: (is_packed && operand.image.is_none() && along[0].size == 1 && across[1].size == 1)
                .into(),
        }
    }
}

/// # Safety
/// As for [`Product::run`].
pub unsafe fn run(product: &Product, machine: &Machine) -> Result<()> {
    let (rows, columns, depth) = (product.a.rows.count(), product.b.rows.count(), product.a.depth.count());
    let (results, batches) = (rows * columns, product.batch[0] * product.batch[1]);
    let has_tiles = machine.kind != Kind::Double && results > 16 && !product.is_tiny();
    let parts = if has_tiles {
        (2 * PROCESSORS / (ceil_div(rows, TILE) * ceil_div(columns, TILE) * batches)).min(depth / 256)
    } else {
        (1024 * PROCESSORS / (results * batches)).min(depth.isqrt()).min(depth / 32)
    };
    let part_depth = round_up(ceil_div(depth, parts.max(1)), 32);
    let parts = ceil_div(depth, part_depth);
    let sums = (parts > 1).then(|| Parts::new(parts, product.batch, product.out, machine)).transpose()?;
    let direct = || RawOutput::new(&product.out, product.batch, product.finish, machine.element_bytes());
    let params = GatherParams {
        operands: [
            RawOperand::new(&product.a, product.shifts, machine),
            RawOperand::new(&product.b, None, machine),
        ],
        out: sums.as_ref().map_or_else(direct, Parts::raw),
        parts,
        part_depth,
        allows_tf32: machine.allows_tf32.into(),
        has_tiles: has_tiles.into(),
    };
    // SAFETY: the caller vouches for the product, and the partial sums were allocated for it.
    unsafe {
        params.launch(&machine.target)?;
        sums.map_or(Ok(()), |sums| sums.add_up(product.finish, 1, machine))
    }
}
