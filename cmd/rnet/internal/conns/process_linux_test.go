package conns

import (
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/beacon"
)

func ownBoards(t *testing.T) []string {
	t.Helper()
	folder, err := os.Open("/proc/self/fd")
	require.NoError(t, err)
	defer folder.Close()
	held, err := holdingsIn(folder)
	require.NoError(t, err)
	return held.boards
}

// Otherwise rnet conns lists the connections of a process that it is asking as its own too.
func TestABoardThatIsBeingReadIsNotTheReaders(t *testing.T) {
	b := beacon.New(slices.Values([]beacon.Conn{}))
	b.Use(1)
	defer b.Use(-1)
	boards := ownBoards(t)
	require.Len(t, boards, 1)

	for _, access := range []int{unix.O_PATH, unix.O_RDONLY} {
		asked, err := os.OpenFile("/proc/self/fd/"+boards[0], access, 0)
		require.NoError(t, err)
		seen := ownBoards(t)
		require.NoError(t, asked.Close())
		require.Equal(t, boards, seen)
	}
}
