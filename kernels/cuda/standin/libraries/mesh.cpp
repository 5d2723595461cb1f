#include "mesh.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "../driver/call.h"
#include "../process.h"

namespace standin {
namespace {

// NCCL waits for a missing rank for ever, so ending the others is their launcher's job. This bound only keeps a failed
// test from leaving processes behind.
constexpr int PATIENCE_MS = 120'000;
constexpr int RETRY_MS = 5;

sockaddr_un address_of(const std::string& name, int rank) {
    sockaddr_un address{AF_UNIX, {}};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s-%d", name.c_str(), rank);
    return address;
}

int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

template <class Transfer, class Byte>
bool transfer_all(Transfer transfer, int socket, Byte* bytes, size_t count) {
    while (count > 0) {
        ssize_t done = transfer(socket, bytes, count, MSG_NOSIGNAL);
        if (done < 0 && errno == EINTR) continue;
        if (done <= 0) return false;
        bytes += done;
        count -= done;
    }
    return true;
}

// A peer that is gone is noticed by its reader.
void send_message(int socket, const std::string& message) {
    size_t length = message.size();
    transfer_all(send, socket, reinterpret_cast<const char*>(&length), sizeof length);
    transfer_all(send, socket, message.data(), length);
}

bool receive_message(int socket, std::string& message) {
    size_t length;
    if (!transfer_all(recv, socket, reinterpret_cast<char*>(&length), sizeof length)) return false;
    message.resize(length);
    return transfer_all(recv, socket, message.data(), length);
}

int connect_to(const std::string& name, int rank) {
    int connection = new_socket();
    sockaddr_un address = address_of(name, rank);
    for (int waited = 0; connect(connection, reinterpret_cast<sockaddr*>(&address), sizeof address);
         waited += RETRY_MS) {
        if (waited > PATIENCE_MS) die("rank %d never joined the communicator", rank);
        usleep(RETRY_MS * 1000);
    }
    return connection;
}

int accept_from(int listener) {
    pollfd knock{listener, POLLIN, 0};
    if (poll(&knock, 1, PATIENCE_MS) == 0) die("a rank never joined the communicator");
    return accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
}

}  // namespace

Mesh::Mesh(const std::string& name, int rank, int ranks) : peers(ranks) {
    Unlocked waiting;
    int listener = new_socket();
    sockaddr_un address = address_of(name, rank);
    if (bind(listener, reinterpret_cast<sockaddr*>(&address), sizeof address) || listen(listener, ranks)) {
        die("rank %d cannot listen: does another have the same number?", rank);
    }
    for (int lower = 0; lower < rank; lower++) {
        peers[lower].socket = connect_to(name, lower);
        send_message(peers[lower].socket, std::to_string(rank));
    }
    for (int joined = rank + 1; joined < ranks; joined++) {
        int connection = accept_from(listener);
        std::string greeting;
        int higher = receive_message(connection, greeting) ? std::stoi(greeting) : ranks;
        if (higher >= ranks || peers[higher].socket >= 0) die("a rank died while joining, or has the wrong number");
        peers[higher].socket = connection;
    }
    ::close(listener);
    // A reader thread always runs, so that two ranks can send each other more than a socket holds.
    for (Peer& peer : peers) {
        if (peer.socket >= 0) peer.reader = std::thread([this, &peer] { read_from(peer); });
    }
}

void Mesh::read_from(Peer& peer) {
    for (bool open = true; open;) {
        std::string message;
        open = receive_message(peer.socket, message);
        std::lock_guard<std::mutex> held(the_lock());
        if (open) peer.inbox.push_back(std::move(message));
        peer.gone = !open;
        announce_change();
    }
}

bool Mesh::await_message(Peer& peer) {
    while (peer.inbox.empty() && !peer.gone) await_change();
    for (int waited = 0; peer.inbox.empty() && !is_closed; waited += RETRY_MS) {
        if (waited > PATIENCE_MS) die("a collective waits for a rank that is gone");
        Unlocked waiting;
        usleep(RETRY_MS * 1000);
    }
    return !is_closed;
}

std::vector<std::string> Mesh::exchange(const std::string& message) {
    for (Peer& peer : peers) {
        if (is_closed) return {};
        if (peer.socket < 0) {
            peer.inbox.push_back(message);
        } else {
            Unlocked waiting;
            send_message(peer.socket, message);
        }
    }
    std::vector<std::string> messages;
    for (Peer& peer : peers) {
        if (!await_message(peer)) return {};
        messages.push_back(std::move(peer.inbox.front()));
        peer.inbox.pop_front();
    }
    return messages;
}

bool Mesh::awaited() const {
    for (const Peer& peer : peers) {
        if (!peer.inbox.empty()) return true;
    }
    return false;
}

void Mesh::close() {
    is_closed = true;
    announce_change();
    Unlocked waiting;
    for (Peer& peer : peers) {
        if (peer.socket < 0) continue;
        shutdown(peer.socket, SHUT_RDWR);
        peer.reader.join();
        ::close(peer.socket);
    }
}

}  // namespace standin
