//! Builds the emulator, and prints the folder to put on `LD_LIBRARY_PATH`.

fn main() {
    println!("{}", troupe_emulator::folder().display());
}
