package goroot

import (
	"cmp"
	"embed"
	"go/ast"
	"go/build"
	"go/build/constraint"
	"go/parser"
	"go/token"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// injected holds the files that are added to Go's packages, and compile only there.
//
//go:embed inject
var injected embed.FS

func injection(name string) []byte {
	data, _ := injected.ReadFile("inject/" + name + ".go.txt")
	return data
}

// A sourceFile is edited as text, at places that its syntax tree gives. No edit adds
// a line, so that a stack trace still fits the original.
type sourceFile struct {
	*ast.File
	name  string
	data  []byte
	edits []edit
}

type edit struct {
	from, to int
	text     string
}

func parse(name string, data []byte, mode parser.Mode) (*sourceFile, error) {
	syntax, err := parser.ParseFile(token.NewFileSet(), name, data, mode|parser.SkipObjectResolution)
	return &sourceFile{File: syntax, name: path.Base(name), data: data}, err
}

func (f *sourceFile) text(from, to token.Pos) string {
	return string(f.data[from-f.FileStart : to-f.FileStart])
}

func (f *sourceFile) replace(from, to token.Pos, text string) {
	f.edits = append(f.edits, edit{int(from - f.FileStart), int(to - f.FileStart), text})
}

func (f *sourceFile) insert(at token.Pos, text string) { f.replace(at, at, text) }

func (f *sourceFile) edited() []byte {
	slices.SortStableFunc(f.edits, func(a, b edit) int { return cmp.Compare(a.from, b.from) })
	var out []byte
	done := 0
	for _, e := range f.edits {
		out = append(append(out, f.data[done:e.from]...), e.text...)
		done = e.to
	}
	return append(out, f.data[done:]...)
}

// A stdPackage is a package of the standard library, as Linux builds it.
type stdPackage struct {
	path  string
	files []*sourceFile
}

func loadStd(root, importPath string, cgo bool) (*stdPackage, error) {
	linux := build.Context{GOOS: "linux", GOARCH: "amd64", Compiler: "gc", CgoEnabled: cgo, ReleaseTags: build.Default.ReleaseTags}
	dir := filepath.Join(root, "src", importPath)
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	pkg := &stdPackage{path: importPath}
	for _, entry := range entries {
		name := entry.Name()
		if entry.IsDir() || path.Ext(name) != ".go" || strings.HasSuffix(name, "_test.go") {
			continue
		}
		if match, err := linux.MatchFile(dir, name); err != nil {
			return nil, err
		} else if !match {
			continue
		}
		data, err := os.ReadFile(filepath.Join(dir, name))
		if err != nil {
			return nil, err
		}
		f, err := parse(importPath+"/"+name, data, parser.ParseComments)
		if err != nil {
			return nil, unrecognised("%v", err)
		}
		pkg.files = append(pkg.files, f)
	}
	return pkg, nil
}

// functions iterates over the package's functions and methods.
func (p *stdPackage) functions(yield func(*sourceFile, *ast.FuncDecl) bool) {
	for _, f := range p.files {
		for _, decl := range f.Decls {
			if fn, ok := decl.(*ast.FuncDecl); ok && !yield(f, fn) {
				return
			}
		}
	}
}

// signature is a function's declaration up to its body, without the word func.
func (f *sourceFile) signature(fn *ast.FuncDecl) string {
	return strings.Join(strings.Fields(f.text(fn.Pos(), fn.Type.End()))[1:], " ")
}

// function finds one by its exact signature, since the text put into it names its parameters.
func (p *stdPackage) function(signature string) (*sourceFile, *ast.FuncDecl, error) {
	for f, fn := range p.functions {
		if f.signature(fn) == signature {
			return f, fn, nil
		}
	}
	return nil, nil, unrecognised("package %s has no func %s", p.path, signature)
}

// A diversion makes a function return early.
type diversion struct{ signature, when, result string }

func (p *stdPackage) divert(diversions ...diversion) error {
	for _, d := range diversions {
		f, fn, err := p.function(d.signature)
		if err != nil {
			return err
		}
		if fn.Body == nil {
			return unrecognised("func %s of package %s has no body", d.signature, p.path)
		}
		f.insert(fn.Body.Lbrace+1, " if "+d.when+" { return "+d.result+" };")
	}
	return nil
}

// addField adds a last field to a struct, so that the others keep their offsets.
func (p *stdPackage) addField(typeName, field string) error {
	for _, f := range p.files {
		for node := range ast.Preorder(f.File) {
			if spec, ok := node.(*ast.TypeSpec); ok && spec.Name.Name == typeName {
				if fields, ok := spec.Type.(*ast.StructType); ok {
					f.insert(fields.Fields.Closing, field+" ")
					return nil
				}
			}
		}
	}
	return unrecognised("package %s has no struct %s", p.path, typeName)
}

// restrict adds a term to the file's build constraint. One that has none gets it on its first empty line.
func (f *sourceFile) restrict(term string) {
	for _, group := range f.Comments {
		for _, comment := range group.List {
			if constraint.IsGoBuild(comment.Text) {
				f.replace(comment.Pos(), comment.End(), "//go:build "+term+" && ("+strings.TrimPrefix(comment.Text, "//go:build ")+")")
				return
			}
		}
	}
	if blank := strings.Index(f.text(f.FileStart, f.Package), "\n\n"); blank >= 0 {
		f.insert(f.FileStart+token.Pos(blank+1), "//go:build "+term)
	} else {
		f.insert(f.FileStart, "//go:build "+term+"\n")
	}
}

// save adds the files that have been edited, and one more. Other systems keep the
// originals, since a generator or a test inherits the GOROOT and may build for one.
func (p *stdPackage) save(changed files, added []byte) {
	for _, f := range p.files {
		if len(f.edits) > 0 {
			original := &sourceFile{File: f.File, data: f.data}
			original.restrict("!linux")
			f.restrict("linux")
			changed["src/"+p.path+"/plain_"+f.name], changed["src/"+p.path+"/"+f.name] = original.edited(), f.edited()
		}
	}
	changed["src/"+p.path+"/rnet_linux.go"] = added
}
