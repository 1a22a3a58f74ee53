//! Derives the Rust side of `csrc/abi`, and C++ that checks each field that was derived.
//!
//! It reads the C++ that those headers keep to: one namespace each, with `constexpr int`s, `enum class`es of
//! `int32_t`, structs of plain fields, and `TCH_OPS_LAUNCHER`s. Functions are left to C++.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, bail};
use heck::ToShoutySnakeCase;

pub struct Header {
    /// A Rust module with the file's name.
    pub rust: String,
    /// C++ that compiles only if each struct has just the fields, and their types, that Rust's has.
    pub check: String,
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
    let word = |word: &str| word.strip_prefix('k').map_or_else(|| word.into(), str::to_shouty_snake_case);
    text.split_whitespace().map(word).collect::<Vec<_>>().join(" ")
}

fn rust_type(cpp: &str) -> Result<String> {
    if let Some(pointee) = cpp.strip_suffix('*') {
        return Ok(match pointee.strip_prefix("const ") {
            Some(pointee) => format!("*const {}", rust_type(pointee)?),
            None => format!("*mut {}", rust_type(pointee)?),
        });
    }
    Ok(match cpp {
        "void" => "std::ffi::c_void",
        "char" => "std::ffi::c_char",
        "int32_t" => "i32",
        "uint32_t" => "u32",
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
        let (name, cpp) = (name.trim().into(), format!("{constant}{base}{pointer}"));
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

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path)?;
        let module = path.file_stem().unwrap_or_default().to_string_lossy();
        let mut header = Self { rust: format!("pub mod {module} {{\n"), check: String::new() };
        for included in text.lines().filter_map(|line| line.strip_prefix("#include \"abi/")) {
            writeln!(header.rust, "pub use super::{}::*;", included.trim_end_matches(".h\""))?;
        }
        let code = text.lines().filter(|line| !line.starts_with('#'));
        let code: Vec<_> =
            code.flat_map(|line| line.split("//").next().unwrap_or("").split_whitespace()).collect();
        let code = code.join(" ");
        let (namespace, body) = code.split_once('{').context("expected a namespace")?;
        writeln!(header.check, "#include \"abi/{module}.h\"\n{namespace}{{")?;
        for statement in statements(body.trim_end_matches('}')) {
            header.translate(statement).with_context(|| format!("{}: `{statement}`", path.display()))?;
        }
        header.rust += "}\n";
        header.check += "}\n";
        Ok(header)
    }

    fn translate(&mut self, statement: &str) -> Result<()> {
        let (head, body) =
            statement.strip_suffix('}').and_then(|s| s.split_once(" {")).unwrap_or((statement, ""));
        if let Some(name) = head.strip_prefix("struct ") {
            self.structure(name, &fields(body)?)?;
        } else if let Some(name) = head.strip_prefix("enum class ").and_then(|s| s.strip_suffix(" : int32_t"))
        {
            let derives = "Clone, Copy, Debug, Default, PartialEq, Eq, Hash";
            writeln!(self.rust, "#[repr(i32)] #[derive({derives})] pub enum {name} {{ #[default] {body} }}")?;
        } else if let Some(constants) = head.strip_prefix("constexpr int ") {
            for constant in items(constants).map(expression) {
                writeln!(self.rust, "pub const {};", constant.replace(" =", ": i64 ="))?;
            }
        } else if let Some(arguments) = head.strip_prefix("TCH_OPS_LAUNCHER") {
            writeln!(self.rust, "crate::sys::launcher!{arguments};")?;
        } else if !head.starts_with("template ") && head != "using Error = char*" {
            bail!("expected a struct, an enum class, constants, a launcher or a function template");
        }
        Ok(())
    }

    fn structure(&mut self, name: &str, fields: &[Field]) -> Result<()> {
        let list = |item: fn(&Field) -> String| fields.iter().map(item).collect::<Vec<_>>().join(", ");
        let (rust, names) = (list(|f| format!("pub {}: {}", f.name, f.rust)), list(|f| f.name.clone()));
        // A problem, which is a key of the cache, may hold structs of whole numbers.
        let is_key = fields.iter().all(|field| field.rust.trim_start_matches('[').starts_with(['i', 'u']));
        let derives = if is_key { ", Debug, PartialEq, Eq, Hash" } else { "" };
        let defaults = list(|f| match f.rust.starts_with('[') {
            true => format!("{}: [Default::default(); _]", f.name),
            false => format!("{}: Default::default()", f.name),
        });
        writeln!(self.rust, "#[repr(C)] #[derive(Clone, Copy{derives})] pub struct {name} {{ {rust} }}")?;
        writeln!(
            self.rust,
            "impl Default for {name} {{ fn default() -> Self {{ Self {{ {defaults} }} }} }}"
        )?;

        // A structured binding compiles only if it names every field.
        writeln!(
            self.check,
            "inline void check({name}& value) {{ [[maybe_unused]] auto& [{names}] = value; }}"
        )?;
        writeln!(self.check, "static_assert(std::is_standard_layout_v<{name}> && alignof({name}) <= 8);")?;
        for Field { name: field, cpp, .. } in fields {
            writeln!(self.check, "static_assert(std::is_same_v<decltype({name}::{field}), {cpp}>);")?;
        }
        Ok(())
    }
}
