package ibvtest

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"syscall"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
)

func (x *fixture) registrar(e *end) ibv.RegisteringPD {
	registrar, ok := e.pd.(ibv.RegisteringPD)
	x.needs(ok, "RegisteringPD")
	return registrar
}

func (e *end) keep(region ibv.MR, err error) ibv.MR {
	require.NoError(e.t, err)
	e.regions = append(e.regions, region)
	return region
}

// sendsFrom sends part of a region, and has the peer check it.
func sendsFrom(from, to *end, region ibv.MR, start int, want []byte) {
	r := to.offer(len(want))
	sge := ibv.SGE{Buf: region.Bytes()[start:][:len(want)], Key: region.LocalKey()}
	from.succeeds(from.post(ibv.OpSend, ibv.SendSignaled, sge), ibv.OpSend)
	to.receives(r, want)
}

func checkRegisterSlice(x *fixture) {
	t := x.t
	client, server := x.connect()
	_, err := x.registrar(client).RegisterMR(nil, 0)
	require.ErrorIs(t, err, syscall.EINVAL)
	_, err = x.registrar(client).RegisterMR(make([]byte, 8), ibv.AccessRemoteWrite)
	require.ErrorIs(t, err, syscall.EINVAL)

	out := pattern(9000, 1)[3:]
	source := client.keep(x.registrar(client).RegisterMR(out, 0))
	require.Same(t, &out[0], &source.Bytes()[0])
	require.Len(t, source.Bytes(), len(out))
	runtime.GC()
	sendsFrom(client, server, source, 0, out)
	require.NoError(t, source.Close())
	assert.Equal(t, pattern(9000, 1)[3:], out, "the memory outlives its region")

	in := make([]byte, 5002)
	target, err := x.registrar(server).RegisterMR(in[1:5001], ibv.AccessLocalWrite)
	if errors.Is(err, errors.ErrUnsupported) {
		return
	}
	server.keep(target, err)
	r := ibv.RecvRequest{ID: server.newID(), SGE: ibv.SGE{Buf: target.Bytes(), Key: target.LocalKey()}}
	n, err := server.postRecv([]ibv.RecvRequest{r})
	server.posted(1, n, err)
	client.succeeds(client.send(pattern(5000, 2)), ibv.OpSend)
	server.receives(r, pattern(5000, 2))
	assert.Zero(t, in[0]|in[5001])
}

func checkRegisterFile(x *fixture) {
	t := x.t
	client, server := x.connect()
	registrar := x.registrar(client)
	data, name := pattern(3*pageSize+5, 1), filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(name, data, 0o600))
	file, err := os.Open(name)
	require.NoError(t, err)
	defer file.Close()
	mapped, err := mapReadOnly(file, len(data))
	x.needs(!errors.Is(err, errors.ErrUnsupported), "mapped files")
	require.NoError(t, err)
	defer func() { assert.NoError(t, unmapMemory(mapped)) }()

	if _, err = registrar.RegisterMR(mapped, ibv.AccessLocalWrite); !errors.Is(err, errors.ErrUnsupported) {
		require.ErrorIs(t, err, syscall.EFAULT)
	}
	region := client.keep(registrar.RegisterMR(mapped, ibv.AccessRemoteRead))
	sendsFrom(client, server, region, 100, data[100:])
	if server.attr.OneSided {
		assert.Equal(t, data[7:], server.read(region.Remote().Add(7), len(data)-7))
	}
	require.NoError(t, region.Close())
	assert.Equal(t, data, mapped, "the mapping outlives its region")
}
