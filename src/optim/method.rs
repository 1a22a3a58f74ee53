//! The update rules and their settings, with PyTorch's defaults.

use crate::Result;
use crate::error::require;

/// Any of [`Sgd`], [`Adam`] and [`AdamW`], by `into()`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Method {
    pub(super) learning_rate: f64,
    pub(super) weight_decay: f64,
    pub(super) rule: Rule,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Rule {
    Sgd { momentum: f64, nesterov: bool },
    Adam { betas: [f64; 2], eps: f64, amsgrad: bool, decouples_decay: bool },
}

impl Method {
    pub(super) fn checked(self) -> Result<Self> {
        let at_least_zero = |name: &str, value: f64| {
            require!(value >= 0.0 && value.is_finite(), name, "a finite number from 0", value);
            Ok(())
        };
        at_least_zero("learning_rate", self.learning_rate)?;
        at_least_zero("weight_decay", self.weight_decay)?;
        match self.rule {
            Rule::Sgd { momentum, nesterov } => {
                at_least_zero("momentum", momentum)?;
                require!(
                    !nesterov || momentum > 0.0,
                    "momentum",
                    "more than 0 for Nesterov's rule",
                    momentum
                );
            }
            Rule::Adam { betas, eps, .. } => {
                at_least_zero("eps", eps)?;
                let fit = betas.iter().all(|beta| (0.0..1.0).contains(beta));
                require!(fit, "betas", "numbers from 0 to below 1", format_args!("{betas:?}"));
            }
        }
        Ok(self)
    }

    /// What is kept in each variable's shape, under PyTorch's names and in its kernels' order.
    pub(super) fn moments(&self) -> &'static [&'static str] {
        match self.rule {
            Rule::Sgd { momentum, .. } => &["momentum_buffer"][..usize::from(momentum != 0.0)],
            Rule::Adam { amsgrad, .. } => {
                &["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][..2 + usize::from(amsgrad)]
            }
        }
    }
}

/// Defines a rule's type, with a method for each setting.
macro_rules! rule {
    ($(#[$doc:meta])* $name:ident { $($(#[$setting_doc:meta])* $setting:ident: $type:ty = $default:expr,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq)]
        #[must_use]
        pub struct $name {
            learning_rate: f64,
            $($setting: $type,)*
        }

        impl $name {
            /// With the default settings.
            pub fn new(learning_rate: f64) -> Self {
                Self { learning_rate, $($setting: $default,)* }
            }

            $(
                $(#[$setting_doc])*
                #[doc = concat!("\n\nBy default `", stringify!($default), "`.")]
                pub fn $setting(self, $setting: $type) -> Self {
                    Self { $setting, ..self }
                }
            )*
        }
    };
}

rule! {
    /// Stochastic gradient descent.
    Sgd {
        /// The share of the last step's direction that is kept.
        momentum: f64 = 0.0,
        /// Whether the momentum is Nesterov's.
        nesterov: bool = false,
        /// This multiple of a variable is added to its gradient.
        weight_decay: f64 = 0.0,
    }
}

impl From<Sgd> for Method {
    fn from(Sgd { learning_rate, momentum, nesterov, weight_decay }: Sgd) -> Self {
        Self { learning_rate, weight_decay, rule: Rule::Sgd { momentum, nesterov } }
    }
}

macro_rules! adam {
    ($(#[$doc:meta])* $name:ident, $weight_decay:expr, $decouples_decay:expr) => {
        rule! {
            $(#[$doc])*
            $name {
                /// The decay of the means of the gradient and of its square.
                betas: [f64; 2] = [0.9, 0.999],
                /// Added to the denominator.
                eps: f64 = 1e-8,
                /// Whether the denominator is the largest so far.
                amsgrad: bool = false,
                /// How strongly variables are pulled towards zero.
                weight_decay: f64 = $weight_decay,
            }
        }

        impl From<$name> for Method {
            fn from($name { learning_rate, betas, eps, amsgrad, weight_decay }: $name) -> Self {
                let rule = Rule::Adam { betas, eps, amsgrad, decouples_decay: $decouples_decay };
                Self { learning_rate, weight_decay, rule }
            }
        }
    };
}

adam! {
    /// Adam (Kingma and Ba, 2015). Weight decay is added to the gradient.
    Adam, 0.0, false
}

adam! {
    /// Adam with weight decay apart from the gradient (Loshchilov and Hutter, 2019).
    AdamW, 0.01, true
}
