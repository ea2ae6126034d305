package settings

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFolderAsPeopleTypeIt(t *testing.T) {
	home, err := os.UserHomeDir()
	require.NoError(t, err)
	here := t.TempDir()
	t.Chdir(here)
	for typed, want := range map[string]string{
		"shm":                 filepath.Join(here, "shm"),
		"./Two words/":        filepath.Join(here, "Two words"),
		` "` + here + "/\"\r": here,
		"~/shm":               filepath.Join(home, "shm"),
		"~shm":                filepath.Join(here, "~shm"),
		",":                   "",
	} {
		got, err := Folder(typed)
		require.NoError(t, err)
		assert.Equal(t, want, got, "%q", typed)
	}
}
