//! Derives the Rust side of a header, and C++ that checks each field that was derived.
//!
//! It reads the C++ that such headers keep to: at most one namespace, with `constexpr int`s, `enum class`es of
//! `int32_t`, structs of plain fields, and launchers. Function templates are left to C++.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, bail};
use heck::{ToShoutySnakeCase, ToSnakeCase};

#[derive(Default)]
pub struct Header {
    /// The file's name, as that of a Rust module.
    pub module: String,
    pub namespace: String,
    /// The module's items, without the launchers.
    pub items: String,
    pub launchers: Vec<Launcher>,
    /// C++ that compiles only if each struct has just the fields, types and layout that Rust's has.
    pub check: String,
}

pub struct Launcher {
    pub name: String,
    /// The struct that it takes.
    pub params: String,
}

fn without_comments(mut text: &str) -> String {
    let mut code = String::new();
    while let Some((before, rest)) = text.split_once('/') {
        code += before;
        (code, text) = match rest.as_bytes().first() {
            Some(b'/') => (code + "\n", rest.split_once('\n').unwrap_or_default().1),
            Some(b'*') => (code + " ", rest[1..].split_once("*/").unwrap_or_default().1),
            _ => (code + "/", rest),
        };
    }
    code + text
}

fn module_of(header: &Path) -> String {
    header.file_stem().unwrap_or_default().to_string_lossy().to_snake_case()
}

/// Cuts `text` after each `;` or `}` outside braces.
fn statements(text: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    let ends = move |c: char| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        depth == 0 && matches!(c, ';' | '}')
    };
    text.split_inclusive(ends)
        .map(|statement| statement.trim_end_matches(';').trim())
        .filter(|s| !s.is_empty())
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// With `kMaxRank` as `MAX_RANK`.
fn expression(text: &str) -> String {
    let word = |word: &str| {
        let constant = word.strip_prefix('k').filter(|rest| rest.starts_with(char::is_uppercase));
        constant.map_or_else(|| word.into(), str::to_shouty_snake_case)
    };
    text.split_whitespace().map(word).collect::<Vec<_>>().join(" ")
}

fn rust_type(cpp: &str) -> Result<String> {
    if let Some(pointee) = cpp.strip_suffix('*') {
        return Ok(match pointee.strip_prefix("const ") {
            Some(pointee) => format!("*const {}", rust_type(pointee)?),
            None => format!("*mut {}", rust_type(pointee)?),
        });
    }
    Ok(match cpp.trim_start_matches("std::") {
        "void" => "std::ffi::c_void",
        "char" => "std::ffi::c_char",
        "int8_t" => "i8",
        "uint8_t" => "u8",
        "int16_t" => "i16",
        "uint16_t" => "u16",
        "int32_t" | "int" => "i32",
        "uint32_t" | "unsigned" => "u32",
        "int64_t" => "i64",
        "uint64_t" => "u64",
        "size_t" => "usize",
        "float" => "f32",
        "double" => "f64",
        "bool" => "bool",
        "Error" => "crate::sys::Status",
        _ if cpp.starts_with(char::is_uppercase) && cpp.chars().all(char::is_alphanumeric) => cpp,
        _ => bail!("the type `{cpp}` has no counterpart in Rust"),
    }
    .into())
}

struct Field {
    name: String,
    cpp: String,
    rust: String,
}

/// `Error (*name)(int32_t argument, …)`
fn callback(result: &str, rest: &str) -> Result<Field> {
    let (name, arguments) = rest.split_once(")(").context("expected a function pointer")?;
    let arguments = arguments.trim_end_matches(')');
    let types = items(arguments).map(|argument| rust_type(argument.rsplit_once(' ').unwrap_or_default().0));
    let types = types.collect::<Result<Vec<_>>>()?.join(", ");
    let returned = if result == "void" { String::new() } else { format!(" -> {}", rust_type(result)?) };
    let (cpp, rust) =
        (format!("{result} (*)({arguments})"), format!("Option<extern \"C\" fn({types}){returned}>"));
    Ok(Field { name: name.into(), cpp, rust })
}

/// `const void *a, *b` or `int32_t a = 0, b[2]`
fn declaration(text: &str) -> Result<Vec<Field>> {
    let (constant, text) = text.strip_prefix("const ").map_or(("", text), |rest| ("const ", rest));
    let (base, declarators) = text.split_at(text.find([' ', '*']).context("expected a type and a name")?);
    let field = |declarator: &str| {
        let declarator = declarator.split(" = ").next().unwrap_or(declarator);
        let (pointer, declarator) = declarator.strip_prefix('*').map_or(("", declarator), |rest| ("*", rest));
        let (name, length) = declarator.trim_end_matches(']').split_once('[').unwrap_or((declarator, ""));
        let (name, cpp): (String, _) = (name.trim().into(), format!("{constant}{base}{pointer}"));
        if !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') || length.contains('[') {
            bail!("expected a field such as `int64_t a`, `const void* b` or `float c[3]`, got `{text}`");
        }
        let rust = rust_type(&cpp)?;
        Ok(match length {
            "" => Field { name, cpp, rust },
            _ => Field {
                name,
                cpp: format!("{cpp}[{length}]"),
                rust: format!("[{rust}; {} as usize]", expression(length)),
            },
        })
    };
    items(declarators).map(field).collect()
}

fn fields(body: &str) -> Result<Vec<Field>> {
    let mut fields = vec![];
    for member in statements(body).filter(|member| !member.ends_with('}')) {
        match member.split_once(" (*") {
            Some((result, rest)) => fields.push(callback(result, rest)?),
            None => fields.extend(declaration(member)?),
        }
    }
    Ok(fields)
}

/// `TCH_OPS_LAUNCHER(name, Params)` in tch-ops, and `void name(const Params&, const tch_ops::Call&)` elsewhere.
fn launcher(statement: &str) -> Option<Launcher> {
    let words: Vec<_> = statement.split([' ', '(', ')', ',', '&']).filter(|word| !word.is_empty()).collect();
    let takes_call = words.iter().any(|word| word.ends_with("Call"));
    match words[..] {
        ["TCH_OPS_LAUNCHER", name, params] => Some(Launcher { name: name.into(), params: params.into() }),
        ["void", name, "const", params, ..] if takes_call => {
            Some(Launcher { name: name.into(), params: params.into() })
        }
        _ => None,
    }
}

impl Header {
    /// C++ includes it relative to `root`.
    pub fn read(path: &Path, root: &Path) -> Result<Self> {
        let text =
            without_comments(String::from_utf8_lossy(&std::fs::read(path)?).trim_start_matches('\u{feff}'));
        let mut header = Self { module: module_of(path), ..Default::default() };
        let (directives, code): (Vec<_>, Vec<_>) =
            text.lines().map(str::trim).partition(|line| line.starts_with('#'));
        let included =
            directives.iter().filter_map(|line| line.strip_prefix("#include \"")?.strip_suffix(".h\""));
        for sibling in included.map(|name| name.to_owned() + ".h") {
            if [root.join(&sibling), path.with_file_name(&sibling)].iter().any(|path| path.exists()) {
                writeln!(header.items, "pub use super::r#{}::*;", module_of(sibling.as_ref()))?;
            }
        }
        let code = code.join(" ").replace('{', " {").split_whitespace().collect::<Vec<_>>().join(" ");
        let (namespace, body) = match code.strip_prefix("namespace ").and_then(|rest| rest.split_once(" {")) {
            Some((namespace, body)) => {
                (namespace, body.trim_end_matches(';').strip_suffix('}').unwrap_or(body))
            }
            None => ("", &code[..]),
        };
        header.namespace = namespace.into();
        let (include, scope) =
            (path.strip_prefix(root)?.display(), if namespace.is_empty() { "checks" } else { namespace });
        // The header may have left another packing on.
        writeln!(
            header.check,
            "#include <type_traits>\n#include \"{include}\"\n#pragma pack()\nnamespace {scope} {{"
        )?;
        for statement in statements(body) {
            header.translate(statement).with_context(|| format!("{}: `{statement}`", path.display()))?;
        }
        header.check += "}\n";
        Ok(header)
    }

    pub fn rust(&self) -> String {
        format!("pub mod r#{} {{\n{}}}\n", self.module, self.items)
    }

    fn translate(&mut self, statement: &str) -> Result<()> {
        let (head, body) =
            statement.strip_suffix('}').and_then(|s| s.split_once(" {")).unwrap_or((statement, ""));
        if let Some(name) = head.strip_prefix("struct ") {
            self.structure(name, &fields(body)?)?;
        } else if let Some(name) = head.strip_prefix("enum class ") {
            let name = name.split([' ', ':']).next().unwrap_or(name);
            let derives = "Clone, Copy, Debug, Default, PartialEq, Eq, Hash";
            writeln!(
                self.items,
                "#[repr(i32)] #[derive({derives})] pub enum {name} {{ #[default] {body} }}"
            )?;
            writeln!(self.check, "static_assert(std::is_same_v<std::underlying_type_t<{name}>, int>);")?;
        } else if let Some(constants) = head.strip_prefix("constexpr int ") {
            for constant in items(constants).map(expression) {
                writeln!(self.items, "pub const {};", constant.replace(" =", ": i64 ="))?;
            }
        } else if let Some(launcher) = launcher(head) {
            self.launchers.push(launcher);
        } else if !head.starts_with("template ") && head != "using Error = char*" {
            bail!(
                "expected a struct, an enum class, `constexpr int`s or `void name(const Params&, const tch_ops::Call&)`; \
                 put other code into a .cuh file"
            );
        }
        Ok(())
    }

    fn structure(&mut self, name: &str, fields: &[Field]) -> Result<()> {
        let list = |item: fn(&Field) -> String| fields.iter().map(item).collect::<Vec<_>>().join(", ");
        let (rust, names) = (list(|f| format!("pub r#{}: {}", f.name, f.rust)), list(|f| f.name.clone()));
        // A problem, which is a key of the cache, may hold structs of whole numbers.
        let is_key = fields.iter().all(|field| field.rust.trim_start_matches('[').starts_with(['i', 'u']));
        let derives = if is_key { ", Debug, PartialEq, Eq, Hash" } else { "" };
        let defaults = list(|f| match f.rust.starts_with('[') {
            true => format!("r#{}: [Default::default(); _]", f.name),
            false => format!("r#{}: Default::default()", f.name),
        });
        writeln!(self.items, "#[repr(C)] #[derive(Clone, Copy{derives})] pub struct {name} {{ {rust} }}")?;
        writeln!(
            self.items,
            "impl Default for {name} {{ fn default() -> Self {{ Self {{ {defaults} }} }} }}"
        )?;

        // A structured binding compiles only if it names every field.
        writeln!(
            self.check,
            "inline void check_fields({name}& value) {{ [[maybe_unused]] auto& [{names}] = value; }}"
        )?;
        let twin: String = fields.iter().map(|f| format!("decltype({name}::{0}) {0}; ", f.name)).collect();
        writeln!(self.check, "struct Natural{name} {{ {twin}}};")?;
        writeln!(
            self.check,
            "static_assert(sizeof({name}) == sizeof(Natural{name}), \"{name} must not be packed\");"
        )?;
        writeln!(
            self.check,
            "static_assert(alignof({name}) == alignof(Natural{name}), \"{name} must not be packed\");"
        )?;
        writeln!(self.check, "static_assert(std::is_standard_layout_v<{name}> && alignof({name}) <= 8);")?;
        for Field { name: field, cpp, .. } in fields {
            writeln!(self.check, "static_assert(std::is_same_v<decltype({name}::{field}), {cpp}>);")?;
        }
        Ok(())
    }
}
