package gotool

import (
	"regexp"
	"slices"
	"strings"

	"github.com/rsock-go/rnet/cmd/rnet/internal/goroot"
)

var loaders = map[string]string{"amd64": "/lib64/ld-linux-x86-64.so.2", "arm64": "/lib/ld-linux-aarch64.so.1"}

// staticFlag matches the C linker's -static and -static-pie, and not -static-libgcc.
var staticFlag = regexp.MustCompile(`-static(-pie)?($|[^-\w])`)

// linksStaticC reports a program with a C library of its own, which cannot load the adapter's libraries.
func linksStaticC(env goEnv, line commandLine) bool {
	return env.CgoEnabled == "1" && staticFlag.MatchString(line.flags["ldflags"])
}

// noLongerStatic names the programs that a plain build would link statically, and
// that will need glibc's loader, through which purego reaches the adapter's libraries.
func noLongerStatic(plain call, env goEnv, line commandLine) []string {
	// With cgo, package net needs the loader anyway, unless the tag says otherwise.
	wouldBeStatic := env.CgoEnabled != "1" || line.hasTag("netgo") && !line.has("race") && !linksStaticC(env, line)
	if !wouldBeStatic || !goroot.UsesPurego(env.GOARCH) || line.hasTag("nordma") {
		return nil
	}
	if line.verb != "build" && line.verb != "install" {
		isKept := line.verb == "test" && (line.has("c") || line.has("o"))
		if !isKept && exists(loaders[env.GOARCH]) { // it runs here, and is gone
			return nil
		}
	}
	if line.isVersioned() || line.verb != "build" && line.verb != "install" { // go list takes neither
		return []string{"a program that imports net"}
	}
	list := append(append([]string{"list"}, line.only("C", "tags", "mod", "modfile", "overlay")...),
		"-e", "-f", `{{if eq .Name "main"}}{{.ImportPath}} {{join .Deps " "}}{{end}}`)
	out, _ := plain.command(append(list, line.packages...)...).Output() // the build will give the same error
	var programs []string
	for listed := range strings.Lines(string(out)) {
		packages := strings.Fields(listed)
		isDynamic := slices.ContainsFunc(packages, func(pkg string) bool { return pkg == "runtime/cgo" || strings.HasSuffix(pkg, "/fakecgo") })
		if slices.Contains(packages, "net") && !isDynamic {
			programs = append(programs, packages[0])
		}
	}
	return programs
}
