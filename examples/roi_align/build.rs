fn main() {
    tch_ops_build::Kernels::new("cuda").compile();
}
