package goroot

import (
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// A program may have a purego of its own, of any version. Two things would clash.
//
// Purego's assembly has symbols that belong to no package. Ours get a prefix.
//
// Without cgo, its package fakecgo defines variables of the runtime, such as _cgo_init,
// and the linker takes only one definition. Ours get the prefix too, and so are no
// longer the runtime's. The process's first instructions copy them there, unless another
// fakecgo has set them. So each binary decides for itself, whatever is built with it.

const (
	fakecgoDir   = "src/" + puregoPath + "/internal/fakecgo"
	symbolPrefix = "rnet_"
)

var (
	globalText   = regexp.MustCompile(`(?m)^TEXT (\w+)\(SB\)`)
	globalSymbol = regexp.MustCompile(`[\w·]+\(SB\)`)
	linkname     = regexp.MustCompile(`(?m)^//go:linkname (\w+) (\S+)$`)
	buildLine    = regexp.MustCompile(`(?m)^//go:build (.*)$`)
	// With cgo these names are the C library's, and only without it purego's.
	fromC = []string{"dlopen", "dlsym", "dlclose", "dlerror"}
	// With cgo the runtime has this one, and so it keeps its name. All copies do the same.
	crosscall2 = regexp.MustCompile(`(?m)^TEXT crosscall2\(SB\), ?`)
)

// An architecture is one on which rnet uses purego, with the instructions that the entry needs.
type architecture struct {
	name, register, move, jump string
	// skipIfZero and skipUnlessZero take the label, and test the register.
	skipIfZero, skipUnlessZero string
}

var architectures = []architecture{
	{"amd64", "AX", "MOVQ", "JMP AX", "TESTQ AX, AX; JZ", "TESTQ AX, AX; JNZ"},
	{"arm64", "R9", "MOVD", "JMP (R9)", "CBZ R9,", "CBNZ R9,"},
}

// UsesPurego reports whether rnet reaches the adapter's libraries on an architecture.
func UsesPurego(goarch string) bool {
	return slices.ContainsFunc(architectures, func(a architecture) bool { return a.name == goarch })
}

// patchEntry makes a process start at runtime·rnetEntry, if the binary defines that.
func patchEntry(root string, changed files) error {
	for _, arch := range architectures {
		name := "src/runtime/rt0_linux_" + arch.name + ".s"
		data, err := os.ReadFile(filepath.Join(root, name))
		if err != nil {
			return err
		}
		entry := regexp.MustCompile(`(?m)^(TEXT _rt0_` + arch.name + `_linux\(SB\).*\n)(\s+JMP\s+_rt0_` + arch.name + `\(SB\)\n)`)
		if !entry.Match(data) {
			return unrecognised("%s has another entry point", name)
		}
		detour := fmt.Sprintf("\t%s runtime·rnetEntry(SB), %s; %s plain; %s; plain:", arch.move, arch.register, arch.skipIfZero, arch.jump)
		changed[name] = append(entry.ReplaceAll(data, []byte("${1}"+detour+"${2}")), "\nGLOBL runtime·rnetEntry(SB), NOPTR, $8\n"...)
	}
	return nil
}

func isolatePurego(changed files) error {
	purego := slices.DeleteFunc(slices.Sorted(maps.Keys(changed)), func(name string) bool { return !strings.HasPrefix(name, "src/"+puregoPath+"/") })
	defined := map[string]bool{}
	for _, name := range purego {
		for _, match := range globalText.FindAllSubmatch(changed[name], -1) {
			defined[string(match[1])] = string(match[1]) != "crosscall2"
		}
	}
	var hooks []string
	for _, name := range purego {
		text := string(changed[name])
		if path.Ext(name) == ".s" {
			text = crosscall2.ReplaceAllString(text, "${0}DUPOK|")
			text = globalSymbol.ReplaceAllStringFunc(text, func(symbol string) string {
				if defined[strings.TrimSuffix(symbol, "(SB)")] {
					return symbolPrefix + symbol
				}
				return symbol
			})
		}
		relink := func(withCgo bool) string {
			return linkname.ReplaceAllStringFunc(text, func(directive string) string {
				local, target, _ := strings.Cut(strings.TrimPrefix(directive, "//go:linkname "), " ")
				isHook := !defined[target] && path.Dir(name) == fakecgoDir
				if !isHook && !defined[target] || withCgo && slices.Contains(fromC, target) {
					return directive
				}
				if isHook && !slices.Contains(hooks, target) {
					hooks = append(hooks, target)
				}
				return "//go:linkname " + local + " " + prefixed(target)
			})
		}
		withCgo, without := relink(true), relink(false)
		if withCgo != without {
			changed[path.Join(path.Dir(name), "cgo_"+path.Base(name))] = []byte(buildLine.ReplaceAllString(withCgo, "//go:build cgo && ($1)"))
			without = buildLine.ReplaceAllString(without, "//go:build !cgo && ($1)")
		}
		changed[name] = []byte(without)
	}
	if !slices.Contains(hooks, "_cgo_init") || !slices.Contains(hooks, "runtime.iscgo") {
		return fmt.Errorf("the source of %s is not laid out as this rnet expects", PuregoModule)
	}
	changed["src/syscall/rnet_hooks_linux.go"] = exposeSyscallHooks(hooks)
	for _, arch := range architectures {
		changed[fakecgoDir+"/rnet_linux_"+arch.name+".s"] = arch.entry(hooks)
	}
	return nil
}

func prefixed(symbol string) string { return symbolPrefix + strings.ReplaceAll(symbol, ".", "_") }

// exposeSyscallHooks lets the entry name those of package syscall. The runtime's are open to all.
func exposeSyscallHooks(hooks []string) []byte {
	code := []byte("package syscall\n\nimport _ \"unsafe\"\n\n")
	for _, hook := range hooks {
		if name, ok := strings.CutPrefix(hook, "syscall."); ok {
			code = fmt.Appendf(code, "//go:linkname %s\n", name)
		}
	}
	return code
}

// entry returns the code that sets the runtime's hooks, unless they are set.
func (a architecture) entry(hooks []string) []byte {
	code := fmt.Appendf(nil, `//go:build !cgo

#include "textflag.h"

DATA runtime·rnetEntry(SB)/8, $entry<>(SB)
GLOBL runtime·rnetEntry(SB), NOPTR, $8

TEXT entry<>(SB), NOSPLIT|NOFRAME, $0
	%s _cgo_init(SB), %s
	%s done
`, a.move, a.register, a.skipUnlessZero)
	for _, hook := range hooks {
		move := a.move
		if hook == "runtime.iscgo" { // the others are pointers
			move = "MOVB"
		}
		code = fmt.Appendf(code, "\t%[1]s %[2]s(SB), %[3]s\n\t%[1]s %[3]s, %[4]s(SB)\n", move, prefixed(hook), a.register, strings.ReplaceAll(hook, ".", "·"))
	}
	return fmt.Appendf(code, "done:\n\tJMP _rt0_%s(SB)\n", a.name)
}
