//! The flags of TGI's launcher that are not honoured: harmless, or refused by name.

use clap::Args;
use clap::builder::BoolishValueParser;
use penstock_protocol::LoadError;

/// Declares a struct of flags that are parsed and kept out of `--help`.
macro_rules! hidden_flags {
    ($(#[$doc:meta])* $name:ident { values: $($value:ident)*; switches: $($switch:ident)*; $($rest:tt)* }) => {
        $(#[$doc])*
        #[derive(Args)]
        pub struct $name {
            $(#[arg(long, env, hide = true)] $value: Option<String>,)*
            $(#[arg(long, env, hide = true, value_parser = BoolishValueParser::new())] $switch: bool,)*
            $($rest)*
        }
    };
}

hidden_flags!(
    /// TGI's flags that would change the result.
    RefusedFlags {
        values: rope_scaling rope_factor;
        switches: ngrok;
    }
);

hidden_flags!(
    /// TGI's flags that tune or wire up its own parts, or that ask for what is always so.
    HarmlessFlags {
        values: waiting_served_ratio max_waiting_tokens shard_uds_path master_addr master_port prometheus_port
            usage_stats watermark_gamma watermark_delta ngrok_authtoken ngrok_edge
            ngrok_domain ngrok_username ngrok_password;
        switches: enable_cuda_graphs disable_custom_kernels trust_remote_code disable_usage_stats disable_crash_reports
            enable_prefill_logprobs;
        #[arg(long, short, hide = true)]
        env: bool,
    }
);

impl RefusedFlags {
    pub fn check(&self) -> Result<(), LoadError> {
        let given = |value: &Option<String>| value.as_ref().is_some_and(|value| !value.is_empty());
        let scale_rope =
            r#"To scale RoPE, give --hf-overrides '{"rope_parameters": {"rope_type": "linear", "factor": 2}}'."#;
        let unsupported = [
            ("--rope-scaling", given(&self.rope_scaling), scale_rope),
            ("--rope-factor", given(&self.rope_factor), scale_rope),
            ("--ngrok", self.ngrok, "Run the tunnel as a program of its own."),
        ];
        unsupported.iter().find(|(_, given, _)| *given).map_or(Ok(()), |(flag, _, instead)| {
            Err(LoadError::new(
                format!("{flag} is not supported"),
                format!("Leave out the flag, and unset its variable. {instead}"),
            ))
        })
    }
}
