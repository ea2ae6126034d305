package gotool

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// checkOverlay refuses an overlay of the standard library. It names files by their
// place in the real GOROOT, so the tool would leave it out in silence.
func checkOverlay(env goEnv, line commandLine) error {
	name := line.flags["overlay"]
	if name == "" {
		return nil
	}
	if !filepath.IsAbs(name) {
		name = filepath.Join(line.flags["C"], name)
	}
	var overlay struct{ Replace map[string]string }
	data, _ := os.ReadFile(name) // the tool reports a bad file
	_ = json.Unmarshal(data, &overlay)
	for replaced := range overlay.Replace {
		if strings.HasPrefix(filepath.Clean(replaced), filepath.Join(env.GOROOT, "src")+string(filepath.Separator)) {
			return fmt.Errorf("-overlay replaces %s, and cannot change the standard library as well as rnet", replaced)
		}
	}
	return nil
}
