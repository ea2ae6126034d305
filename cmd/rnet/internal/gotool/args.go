package gotool

import (
	"regexp"
	"slices"
	"strings"
)

// valueFlags are the build flags that take a value.
var valueFlags = strings.Fields(`C o p asmflags buildmode compiler covermode coverpkg exec gccgoflags gcflags installsuffix ldflags
	mod modfile overlay pgo pkgdir tags toolexec debug-actiongraph debug-runtime-trace debug-trace`)

// A commandLine is the little that rnet needs to know of the go tool's arguments.
// The tool gets them as they came, and finds what is wrong with them.
type commandLine struct {
	verb string
	// asksForHelp counts only the first argument. A later -h may be a value, or a test's own flag.
	asksForHelp bool
	// flags has the last value of each flag, by its name without dashes.
	flags map[string]string
	// packages are those of build, install and run.
	packages []string
}

func parseArgs(args []string) commandLine {
	c := commandLine{flags: map[string]string{}}
	if args = c.takeFlags(args); len(args) == 0 { // -C may come first
		return c
	}
	c.verb, args = args[0], args[1:]
	c.asksForHelp = len(args) > 0 && slices.Contains([]string{"-h", "-help", "--help"}, args[0])
	switch c.verb {
	case "build", "install":
		c.packages = c.takeFlags(args)
	case "run": // what follows the package, or the files, is the program's
		args = c.takeFlags(args)
		files := slices.IndexFunc(append(slices.Clone(args), ""), func(arg string) bool { return !strings.HasSuffix(arg, ".go") })
		c.packages = args[:min(max(files, 1), len(args))]
	case "test": // flags may follow packages
		if end := slices.IndexFunc(args, func(arg string) bool { return arg == "-args" || arg == "--args" || arg == "--" }); end >= 0 {
			args = args[:end]
		}
		for args = c.takeFlags(args); len(args) > 0; {
			args = c.takeFlags(args[1:])
		}
	case "generate", "tool":
		c.takeFlags(args)
	}
	return c
}

// takeFlags records the flags that args start with, and returns the rest.
func (c commandLine) takeFlags(args []string) []string {
	for len(args) > 0 && strings.HasPrefix(args[0], "-") {
		name, value, hasValue := strings.Cut(strings.TrimLeft(args[0], "-"), "=")
		if args = args[1:]; name == "" {
			break
		}
		if !hasValue && slices.Contains(valueFlags, name) && len(args) > 0 {
			value, args = args[0], args[1:]
		}
		c.flags[name] = value
	}
	return args
}

var quotedOrBare = regexp.MustCompile(`"[^"]*"|'[^']*'|\S+`)

// addDefaults takes from GOFLAGS what the command line does not say.
func (c commandLine) addDefaults(goflags string) {
	defaults := commandLine{flags: map[string]string{}}
	for _, field := range quotedOrBare.FindAllString(goflags, -1) {
		defaults.takeFlags([]string{strings.Trim(field, `'"`)})
	}
	for name, value := range defaults.flags {
		if !c.has(name) {
			c.flags[name] = value
		}
	}
}

func (c commandLine) has(flag string) bool {
	_, ok := c.flags[flag]
	return ok
}

func (c commandLine) hasTag(tag string) bool {
	return slices.Contains(strings.FieldsFunc(c.flags["tags"], func(r rune) bool { return r == ',' || r == ' ' }), tag)
}

// builds reports whether the command makes programs.
func (c commandLine) builds() bool {
	return slices.Contains([]string{"build", "install", "run", "test", "generate", "tool"}, c.verb) && !c.asksForHelp
}

// isVersioned reports the form pkg@version, for which no local go.mod counts.
func (c commandLine) isVersioned() bool {
	return c.verb != "build" && len(c.packages) > 0 && strings.Contains(c.packages[0], "@") &&
		!strings.HasPrefix(c.packages[0], ".") && !strings.HasPrefix(c.packages[0], "/") && !strings.HasSuffix(c.packages[0], ".go")
}

// only returns the named flags that were given, as arguments.
func (c commandLine) only(names ...string) (args []string) {
	for _, name := range names {
		if value, ok := c.flags[name]; ok && slices.Contains(valueFlags, name) {
			args = append(args, "-"+name+"="+value)
		} else if ok && value != "false" {
			args = append(args, "-"+name)
		}
	}
	return args
}
