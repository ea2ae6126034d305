package conns

import (
	"io"

	"github.com/rsock-go/rnet/cmd/rnet/internal/proctcp"
)

// procTable is for a namespace that we may not enter, or a kernel with no sock_diag. It has no byte counts.
func procTable(p *process) (socketTable, error) {
	table := socketTable{}
	if err := table.readProc(p, "net/tcp"); err != nil {
		return nil, err
	}
	if err := table.readProc(p, "net/tcp6"); err != nil && !isGone(err) { // a kernel may lack IPv6
		return nil, err
	}
	return table, nil
}

func (t socketTable) readProc(p *process, name string) error {
	file, err := p.open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	text, err := io.ReadAll(file)
	for s := range proctcp.Parse(string(text)) {
		if state := tcpState(s.State); stateNames[state] != "" {
			t[s.Inode] = newSocket(ends{s.Local, s.Remote}, state, s.SendQueue, s.RecvQueue)
		}
	}
	return err
}
