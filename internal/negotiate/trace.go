package negotiate

import (
	"context"
	"net"
	"reflect"
	"sync"
)

// Package net finds httptrace's hooks in a context, under a key and in a struct
// that are internal to the standard library. Reflection reaches them without
// linking crypto/tls into every program, as importing httptrace would.

type keySpy struct {
	context.Context
	saw func(key any)
}

func (s keySpy) Value(key any) any {
	s.saw(key)
	return nil
}

// traceKey learns the key from a dial that fails before it makes a socket.
var traceKey = sync.OnceValue(func() (found any) {
	spy := keySpy{context.Background(), func(key any) {
		if reflect.TypeOf(key).String() == "nettrace.TraceKey" {
			found = key
		}
	}}
	_, _ = new(net.Dialer).DialContext(spy, "", "")
	return found
})

// A connectTrace holds the hooks around each address's dial. Either may be nil.
type connectTrace struct {
	network string
	onStart func(network, addr string)
	onDone  func(network, addr string, err error)
}

// takeConnectTrace moves those hooks out of ctx, so that they do not see the
// sockets made on the dial's behalf. The hooks of name resolution stay.
func takeConnectTrace(ctx context.Context, network string) (context.Context, connectTrace) {
	taken := connectTrace{network: network}
	hooks := reflect.Indirect(reflect.ValueOf(ctx.Value(traceKey())))
	if hooks.Kind() != reflect.Struct {
		return ctx, taken
	}
	rest := reflect.New(hooks.Type())
	rest.Elem().Set(hooks)
	takeHook(rest.Elem().FieldByName("ConnectStart"), &taken.onStart)
	takeHook(rest.Elem().FieldByName("ConnectDone"), &taken.onDone)
	return context.WithValue(ctx, traceKey(), rest.Interface()), taken
}

func takeHook[F any](field reflect.Value, hook *F) {
	if field.CanSet() {
		*hook, _ = reflect.TypeAssert[F](field)
		field.SetZero()
	}
}

func (t connectTrace) start(addr *net.TCPAddr) {
	if t.onStart != nil {
		t.onStart(t.network, addr.String())
	}
}

func (t connectTrace) done(addr *net.TCPAddr, err error) {
	if t.onDone != nil {
		t.onDone(t.network, addr.String(), err)
	}
}
