use rstest::rstest;
use tch::{Device, Kind, Tensor};
use tch_ops::dispatch::Handle;
use tch_ops::{Window, col2im, f_col2im, f_col2im_out, f_im2col, f_im2col_out, im2col};

use crate::cases::{self, window};
use crate::reference;
use crate::support::{CUDA, assert_close, assert_error, expand, leaf, on_each_device, own_gpu, random};

#[expand(on_each_device)]
#[rstest]
fn the_last_two_axes_may_be_transposed(device: Device) {
    let x = leaf(&random(&[2, 3, 5, 7], 0, Kind::Float, device).transpose(2, 3));
    cases::im2col(&[2, 3, 7, 5], [3, 2], window([1, 2], [1, 0], [1, 1])).check("transposed", &[x]);
}

#[expand(on_each_device)]
#[rstest]
fn bad_geometry_is_named_and_the_next_call_works(device: Device) {
    let (x, plain) = (random(&[1, 2, 4, 6], 0, Kind::Float, device), Window::default());
    let col = im2col(&x, [3, 3], plain);
    for value in [0, -1, i64::MAX, i64::MIN, 1 << 32] {
        let (pair, got) = ([1, value], format!("got [1, {value}]"));
        let windows = [
            ("`stride`", Window { stride: pair, ..plain }),
            ("`dilation`", Window { dilation: pair, ..plain }),
            ("`padding`", Window { padding: pair, ..plain }),
        ];
        for (name, window) in &windows[..if value == 0 { 2 } else { 3 }] {
            assert_error(f_im2col(&x, [3, 3], *window), &["tch_ops::im2col", name, &got]);
            assert_error(f_col2im(&col, None, *window), &["tch_ops::col2im", name, &got]);
        }
        assert_error(f_im2col(&x, pair, plain), &["`kernel`", &got]);
        assert_error(f_col2im(&col, Some([4, value]), plain), &["`size`"]);
    }
    assert_error(f_im2col(&x, [5, 1], plain), &["`x`", "a window of [5, 1]", "got the size [4, 6]"]);
    assert_error(f_im2col(&x.get(0).get(0), [1, 1], plain), &["`x`", "got [4, 6]"]);
    assert_error(
        f_im2col(&x, [1 << 29; 2], Window { padding: [1 << 29; 2], ..plain }),
        &["tch_ops::im2col", "overflow"],
    );
    assert_error(
        f_col2im(&col, Some([5, 6]), plain),
        &["`size`", "[2, 4] windows", "got [5, 6], which has [3, 4]"],
    );
    assert_error(
        f_col2im(&col, None, Window { padding: [2, 0], ..plain }),
        &["`col`", "got the size [0, 6]"],
    );
    let three = Handle::find("tch_ops::im2col").unwrap().call(&[(&x).into(), [1, 1, 1].into()]);
    assert_error(three, &["`kernel`", "two values", "got [1, 1, 1]"]);
    assert_close("next call", &im2col(&x, [3, 3], plain), &reference::im2col(&x, [3, 3], plain));
}

#[expand(on_each_device)]
#[rstest]
fn out_may_be_a_slice_but_may_not_overlap(device: Device) {
    let same = window([1, 1], [1, 1], [1, 1]);
    let buffer = random(&[2, 20, 4, 4], 0, Kind::Float, device);
    let (x, before) = (buffer.narrow(1, 0, 2), buffer.narrow(1, 0, 2).copy());
    let columns_at = |start| buffer.narrow(1, start, 18).view([2, 2, 3, 3, 4, 4]);
    assert_error(f_im2col_out(&x, [3, 3], same, &columns_at(1)), &["im2col.out", "apart from `x`"]);
    assert_error(f_im2col_out(&x, [3, 2], same, &columns_at(2)), &["`out`", "[2, 2, 3, 2, 4, 5]"]);
    f_im2col_out(&x, [3, 3], same, &columns_at(2)).unwrap();
    assert!(x.equal(&before) && columns_at(2).equal(&reference::im2col(&x, [3, 3], same)));

    assert_error(f_col2im_out(&columns_at(1), None, same, &x), &["col2im.out", "apart from `col`"]);
    f_col2im_out(&columns_at(2), None, same, &x).unwrap();
    assert_close("image", &x, &reference::col2im(&columns_at(2), None, same));
}

/// One plane's columns pass 2^31 elements. The rows are equal, so a strip of the image gives every row.
#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn huge_columns_pass_2_31_elements() {
    let _gpu = own_gpu();
    let (side, same) = (15_600, window([1, 1], [1, 1], [1, 1]));
    let row = random(&[1, 1, side], 0, Kind::Half, CUDA);
    let columns = im2col(&row.repeat([1, side, 1]), [3, 3], same);
    let expected = reference::im2col(&row.repeat([1, 4, 1]), [3, 3], same);
    assert!(columns.numel() > 1 << 31 && columns.narrow(3, -2, 2).equal(&expected.narrow(3, -2, 2)));
    let image = reference::col2im(&expected.to_kind(Kind::Double), None, same);
    assert_close("last rows", &col2im(&columns, None, same).narrow(1, -2, 2), &image.narrow(1, -2, 2));
}

#[test]
fn huge_padding_costs_only_the_output() {
    let x = Tensor::from(7f32).view([1, 1, 1]);
    let y = im2col(&x, [3, 1], window([1, 1], [1 << 28, 0], [1 << 28, 1]));
    assert_eq!(crate::support::values(&y), [0., 7., 0.]);
}
