package shm

import (
	"testing"

	"github.com/rsock-go/rnet/ibv/ibvtest"
)

func TestSuite(t *testing.T) {
	ibvtest.RunSuite(t, func(*testing.T) ibvtest.Rig {
		return ibvtest.Rig{Client: newProvider(), Server: newProvider(), Addr: privateAddr().Addr()}
	})
}

func TestSuiteUnderStrictOvercommit(t *testing.T) {
	ibvtest.RunSuite(t, func(*testing.T) ibvtest.Rig {
		return ibvtest.Rig{Client: strictProvider(), Server: strictProvider(), Addr: privateAddr().Addr()}
	})
}
