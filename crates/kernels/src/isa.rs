//! Finds the CPU's instruction sets, and compiles a kernel for each.

use std::{env, sync::LazyLock};

/// An instruction set that this CPU is known to have.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(crate) Detected);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Detected {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(crate::x86::Avx2),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(crate::x86::AvxVnni),
    #[cfg(target_arch = "x86_64")]
    Avx512(crate::x86::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(crate::x86::Avx512Vnni),
    #[cfg(target_arch = "aarch64")]
    Neon(crate::arm::Neon),
}

impl Isa {
    /// Every instruction set that this CPU has, slowest first.
    pub fn available() -> Vec<Self> {
        let detected = [
            Some(Detected::Portable),
            #[cfg(target_arch = "x86_64")]
            crate::x86::Avx2::detect().map(Detected::Avx2),
            #[cfg(target_arch = "x86_64")]
            crate::x86::AvxVnni::detect().map(Detected::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            crate::x86::Avx512::detect().map(Detected::Avx512),
            #[cfg(target_arch = "x86_64")]
            crate::x86::Avx512Vnni::detect().map(Detected::Avx512Vnni),
            #[cfg(target_arch = "aarch64")]
            crate::arm::Neon::detect().map(Detected::Neon),
        ];
        detected.into_iter().flatten().map(Self).collect()
    }

    /// The fastest that this CPU has, unless libtorch's own variable holds the process to AVX2.
    pub fn best() -> Self {
        static BEST: LazyLock<Isa> = LazyLock::new(|| {
            let held = env::var("ATEN_CPU_CAPABILITY").ok().filter(|name| name == "avx2");
            let held = held.and_then(|name| Isa::named(&name));
            held.or_else(|| Isa::available().pop()).unwrap_or(Isa(Detected::Portable))
        });
        *BEST
    }

    /// The one of this [name](Self::name), if this CPU has it.
    pub fn named(name: &str) -> Option<Self> {
        Self::available().into_iter().find(|isa| isa.name() == name)
    }

    /// Its name in logs and flags.
    pub fn name(self) -> &'static str {
        match self.0 {
            Detected::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Detected::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Detected::AvxVnni(_) => "avx-vnni",
            #[cfg(target_arch = "x86_64")]
            Detected::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Detected::Avx512Vnni(_) => "avx512-vnni",
            #[cfg(target_arch = "aarch64")]
            Detected::Neon(_) => "neon-dotprod",
        }
    }

    /// Whether it is AVX2 or a successor.
    pub fn is_avx(self) -> bool {
        cfg!(target_arch = "x86_64") && !matches!(self.0, Detected::Portable)
    }
}

/// Compiles `$body` for each instruction set, with `$simd` as its token, and runs the one for `$isa`.
/// Whatever the body calls must be `#[inline(always)]`, or it is compiled without those instructions.
macro_rules! dispatch {
    ($isa:expr, |$simd:pat_param| $body:expr) => {
        dispatch!(
            @ $isa, $simd, $body, "x86_64" Avx2, "x86_64" AvxVnni, "x86_64" Avx512, "x86_64" Avx512Vnni, "aarch64" Neon
        )
    };
    (@ $isa:expr, $simd:pat_param, $body:expr, $($arch:literal $set:ident),*) => {
        match $isa.0 {
            $crate::isa::Detected::Portable => {
                let $simd = $crate::simd::Portable;
                $body
            }
            $(#[cfg(target_arch = $arch)]
            $crate::isa::Detected::$set(token) => token.enter(
                #[inline(always)]
                |$simd| $body,
            ),)*
        }
    };
}
pub(crate) use dispatch;

/// Declares a token that exists only on a CPU with the features, which the macro `$detected` looks for.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! token {
    ($name:ident, $detected:ident, $($feature:tt),*) => {
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct $name(());

        impl $name {
            pub fn detect() -> Option<Self> {
                ($(std::arch::$detected!($feature))&&*).then_some(Self(()))
            }

            /// Runs `kernel`, which is inlined here, with the features enabled.
            #[inline(always)]
            pub fn enter<R>(self, kernel: impl FnOnce(Self) -> R) -> R {
                $(#[target_feature(enable = $feature)])*
                fn enabled<R>(token: $name, kernel: impl FnOnce($name) -> R) -> R {
                    kernel(token)
                }
                // SAFETY: `detect` found the features.
                unsafe { enabled(self, kernel) }
            }
        }
    };
}

/// Defines methods whose bodies are register intrinsics of the token's instruction set.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` proves that the CPU has these instructions, and none of them dereferences a pointer.
            unsafe { $body }
        }
    )*};
}

/// Evaluates `$each` for every register of a vector that takes several.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! registers {
    ([$($index:literal)*] |$register:ident| $each:expr) => {
        [$({
            let $register: usize = $index;
            $each
        }),*]
    };
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) use {intrinsics, registers, token};
